"""Inside a simulated Python, make up for what an overlay cannot do without root.

This is about scripts running as they would, and not about safety: without it, these calls fail and change nothing.
"""

import contextlib
import errno
import os
import shutil
import socket
import sys
from typing import Any

from fsdpkit.simulator.process.link import SCRATCH
from fsdpkit.simulator.process.patching import also_where_imported, around
from fsdpkit.simulator.sandbox import native_files
from fsdpkit.simulator.sandbox.overlay.requests import CHANGE, REMOVE, SOCKET_FILE, TRUNCATE

_ADDRESS = os.path.join(SCRATCH, SOCKET_FILE)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, its paths: the position of the path, that of the descriptor it is relative to, and the intent.
_EVENTS: dict[str, tuple[tuple[int, int | None, str], ...]] = {
    "os.chdir": ((0, None, CHANGE),),  # a folder that is in use can no longer be copied for the script
    "os.chmod": ((0, 2, CHANGE),),
    "os.link": ((0, 2, CHANGE), (1, 3, CHANGE)),
    "os.mkdir": ((0, 2, CHANGE),),
    "os.remove": ((0, 1, REMOVE),),
    "os.rename": ((0, 2, CHANGE), (1, 3, REMOVE)),
    "os.rmdir": ((0, 1, REMOVE),),
    "os.symlink": ((1, 2, CHANGE),),
    "os.truncate": ((0, None, CHANGE),),
    "os.utime": ((0, 3, CHANGE),),
}
_ON_THE_LINK_ITSELF = ("os.link", "os.remove", "os.rename", "os.rmdir", "os.symlink")


def install() -> None:
    sys.addaudithook(_before)
    native_files.install(for_reading=lambda path: path, for_writing=_for_writing)
    with also_where_imported():
        for name in ("rename", "replace"):
            around(os, name)(_rename)


def _prepare(path: Any, intent: str, folder: int = -1, follow: bool = True) -> None:
    """Have the keeper make the path changeable. See [Note: Foreign files] and [Note: The view]."""
    if not isinstance(path, str | bytes | os.PathLike):
        return
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        name = os.path.join("" if folder < 0 else f"/proc/self/fd/{folder}", os.fsdecode(path))
        parent, last = os.path.split(name.rstrip("/"))
        real = os.path.realpath(name) if follow else os.path.normpath(os.path.join(os.path.realpath(parent), last))
        line.connect(_ADDRESS)
        line.send(os.fsencode(f"{intent} {real}"))
        line.recv(1)


def _for_writing(path: Any, keep_contents: bool = False) -> Any:
    _prepare(path, CHANGE if keep_contents else TRUNCATE)
    return path


def _before(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        if arguments[2] & _WRITES:
            _for_writing(arguments[0], keep_contents=not arguments[2] & os.O_TRUNC)
    elif event in _EVENTS:
        for path, folder, intent in _EVENTS[event]:
            _prepare(arguments[path], intent, arguments[folder] if folder else -1, event not in _ON_THE_LINK_ITSELF)
    elif event == "shutil.rmtree":  # it keeps each folder open while it empties it
        for name, _, _ in os.walk(arguments[0]):
            _prepare(name, CHANGE)


def _rename(original: Any, src: Any, dst: Any, **folders: int | None) -> None:
    """Without root, overlayfs cannot rename a real folder, nor anything to another overlay. Copy it, as `mv` does."""
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY) or any(folders.values()):
            raise
        is_folder = os.path.isdir(src) and not os.path.islink(src)
        os.lstat(src)  # the kernel looks at the mounts first, so the source may be missing
        if os.path.lexists(dst):
            (os.rmdir if is_folder else os.unlink)(dst)  # which fail where a rename would
        if is_folder:
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)
