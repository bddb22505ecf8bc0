"""List, make and remove mounts."""

import os
import sys

from fsdpkit.simulator.sandbox import libc

_REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_DETACH = 2
_MOUNT_SETATTR, _CURRENT_FOLDER, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1


def kinds() -> dict[str, str]:
    """The type of the file system at each mount point. Of several at one point, the last hides the others."""
    with open("/proc/self/mountinfo", "rb") as file:
        lines = [os.fsdecode(line).split(" ") for line in file]
    return {_unescaped(words[4]): words[words.index("-", 6) + 1] for words in lines}


def _unescaped(path: str) -> str:
    """The kernel writes a space, a tab, a newline or a backslash as a backslash and three octal digits."""
    first, *others = path.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in others)


def sockets() -> set[str]:
    """The paths at which servers listen."""
    try:
        with open("/proc/net/unix", "rb") as file:
            return {os.fsdecode(line[line.index(b" /") + 1 : -1]) for line in file if b" /" in line}
    except OSError:
        return set()


def overlay(lower: str, upper: str, work: str, target: str, options: str) -> None:
    """Show `lower` at `target`, with all changes going to `upper`."""
    # Named by descriptor, since a comma or a colon in a path would be read as part of the options.
    descriptors = [os.open(path, os.O_PATH) for path in (lower, upper, work)]
    try:
        folders = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*descriptors)
        # Without `volatile`, the end of a rehearsal would wait for the whole disk to be flushed.
        libc.call("mount", "overlay", target, "overlay", 0, f"{folders},volatile,index=off,metacopy=off,{options}")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def tmpfs(target: str) -> None:
    libc.call("mount", "tmpfs", target, "tmpfs", 0, "mode=700")


def bind(source: str, target: str) -> None:
    """Show `source`, with the mounts below it, at `target` too."""
    libc.call("mount", source, target, None, _BIND | _RECURSIVE, None)


def move(source: str, target: str) -> None:
    libc.call("mount", source, target, None, _MOVE, None)


def make_private(target: str) -> None:
    libc.call("mount", None, target, None, _PRIVATE | _RECURSIVE, None)


def make_read_only(target: str) -> None:
    """For all mounts below it too. Devices, pipes and sockets can still be written to."""
    attributes = _READ_ONLY.to_bytes(8, sys.byteorder) + bytes(24)  # struct mount_attr
    arguments = _CURRENT_FOLDER, target, _AT_RECURSIVE, attributes, len(attributes)
    libc.call("syscall", _MOUNT_SETATTR, *arguments, shown_as="mount_setattr, which needs Linux 5.12")


def forget_lookups(target: str) -> None:
    """Remounting makes the kernel drop what it remembers of the names that are not in use."""
    libc.call("mount", None, target, None, _REMOUNT, None)


def unmount(target: str) -> None:
    libc.call("umount2", target, _DETACH)
