"""Have Landlock refuse this thread, and the processes that it starts, every write outside the scratch folder."""

import contextlib
import os
import stat
import struct

from fsdpkit.simulator.sandbox import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38

_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE = 1 << 1, 1 << 5, 1 << 8
_REMOVE_OR_MAKE_ANYTHING = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 13, 1 << 14  # from versions 2 and 3 on
SHARED_MEMORY = "/dev/shm"


def version() -> int:
    return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION, shown_as="Landlock")


def restrict(scratch: str, version: int) -> None:
    changes = _WRITE_FILE | _REMOVE_OR_MAKE_ANYTHING
    changes |= (_MOVE_BETWEEN_FOLDERS if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    writing = changes & (_WRITE_FILE | _TRUNCATE)
    allowed = {scratch: changes, "/dev": writing, "/proc": writing, SHARED_MEMORY: _MAKE_FILE | _REMOVE_FILE}
    allowed |= {f"/proc/self/fd/{number}": writing for number in logs()}

    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("=Q", changes), 8, 0, shown_as="Landlock")
    try:
        for path, rights in allowed.items():
            with contextlib.suppress(FileNotFoundError):
                _allow(ruleset, path, rights)
        libc.call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        libc.call("syscall", _RESTRICT_SELF, ruleset, 0, shown_as="Landlock")
    finally:
        os.close(ruleset)


def logs() -> dict[int, os.stat_result]:
    """The files that the user has sent our output to, by descriptor. A script may open them again as /dev/stdout."""
    found = {}
    for number in (1, 2):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.fstat(number)).st_mode):
                found[number] = status
    return found


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, shown_as="Landlock")
    except OSError:
        if not path.startswith("/proc/self/fd/"):  # a file that is only in memory takes no rule, and needs none
            raise
    finally:
        os.close(descriptor)
