"""Give this process mounts of its own, whether or not it is root."""

import os

from fsdpkit.simulator.sandbox import libc
from fsdpkit.simulator.sandbox.overlay import mounts

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000


def unshare() -> None:
    try:
        libc.call("unshare", _NEW_MOUNTS)
    except PermissionError:
        try:
            _unshare_with_users()
        except OSError as error:
            raise OSError(error.errno, f"user namespaces are not allowed, {error.strerror}") from None
    # From here on, no mount of ours reaches the rest of the machine, and no new mount of the machine's reaches us.
    mounts.make_private("/")


def _unshare_with_users() -> None:
    """A new user namespace gives us the right to mount. Everyone keeps their id, so the script is not root in it."""
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        _unshare_as_root()
    else:
        libc.call("unshare", _NEW_USERS | _NEW_MOUNTS)
    if not _read("/proc/self/gid_map"):  # the kernel lets a process map only its own user and group
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/gid_map", f"{group} {group} 1")
    if not _read("/proc/self/uid_map"):
        _write("/proc/self/uid_map", f"{user} {user} 1")


def _unshare_as_root() -> None:
    """Root in a container may not mount, but reads every user's files. To keep that, all ids must be mapped.

    Only a process that stays outside the new namespace may do so.
    """
    parent, (has_unshared, say_unshared) = os.getpid(), os.pipe()
    if not (child := os.fork()):
        try:
            os.close(say_unshared)
            os.read(has_unshared, 1)
            for name in ("uid_map", "gid_map"):
                ranges = [line.split() for line in _read(f"/proc/self/{name}").splitlines()]
                _write(f"/proc/{parent}/{name}", "".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        finally:
            os._exit(0)
    try:
        libc.call("unshare", _NEW_USERS | _NEW_MOUNTS)
    finally:
        os.close(say_unshared)
        os.waitpid(child, 0)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
