"""Run a command as on another kind of Linux machine. The kernel itself refuses, so nothing of ours is mocked."""

import ctypes
import errno
import json
import os
import stat
import struct
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

USER, PROJECT_GROUP = 54321, 54322
_UNSHARE, _MOUNT = (97, 40) if os.uname().machine == "aarch64" else (272, 165)
_LANDLOCK = 444
_BIND, _PRIVATE, _NEW_MOUNTS, _SYS_ADMIN = 0x5000, 0x44000, 0x20000, 21


@dataclass(frozen=True)
class Machine:
    user: int | None = None  # unset, whoever runs the tests
    namespaces: bool = True
    mounting: bool = True  # Ubuntu 24.04 gives a user a namespace, but no rights in it
    landlock: bool = True
    root_may_mount: bool = True  # not in a container
    mounts: tuple[tuple[str, str], ...] = ()  # each a file or folder, and where it is to be mounted

    def run(self, *arguments, cwd, variables=None, timeout=200):
        """Run `python ARGUMENTS`."""
        command = [sys.executable, "-I", "-S", __file__, json.dumps(asdict(self)), *map(str, arguments)]
        environment = os.environ | (variables or {})
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def _call(name, *arguments):
    words = [ctypes.c_long(each) if isinstance(each, int) else each and os.fsencode(each) for each in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*words) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _open_the_way_to_python():
    """Python and this checkout may be in root's home. In our own mounts, that folder then holds only them."""
    needed = {Path(sys.base_prefix).resolve(), Path(sys.executable).parents[1], Path(__file__).parents[3]}
    descriptors = {path: os.open(path, os.O_PATH) for path in sorted(needed)}
    for path, descriptor in descriptors.items():
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                _call("mount", "tmpfs", parent, "tmpfs", 0, "mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            _call("mount", f"/proc/self/fd/{descriptor}", path, None, _BIND, None)


def _refuse(number, error):
    """A seccomp filter, which is how a container does it."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error), (0x06, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    _call("prctl", 38, 1, 0, 0, 0)  # no new privileges
    _call("prctl", 22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


def _become(machine):
    if machine.mounts or machine.user:
        _call("unshare", _NEW_MOUNTS)
        _call("mount", None, "/", None, _PRIVATE, None)
    for source, target in machine.mounts:
        _call("mount", source, target, None, _BIND, None)
    if not machine.root_may_mount:
        _call("prctl", 24, _SYS_ADMIN, 0, 0, 0)  # drop it from the bounding set
    if machine.user:
        _open_the_way_to_python()
        os.setgroups([PROJECT_GROUP])
        os.setgid(machine.user)
        os.setuid(machine.user)
    if not machine.namespaces:
        _refuse(_UNSHARE, errno.EPERM)
    if not machine.mounting:
        _refuse(_MOUNT, errno.EACCES)
    if not machine.landlock:
        _refuse(_LANDLOCK, errno.ENOSYS)


if __name__ == "__main__":
    _become(Machine(**json.loads(sys.argv[1])))
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
