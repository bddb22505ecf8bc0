"""Keep a process that only reads a batch from changing files, though its dataset may keep a log or fill a cache.

A file that it writes goes to a scratch folder, from where it reads it back. Any other change is refused.
See Note [Reading a batch aside].
"""

import builtins
import io
import os
import sys
import tempfile
from contextlib import nullcontext
from typing import Any

import filelock
import torch

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events that change the file system, with the positions of the paths among their arguments.
_CHANGES: dict[str, tuple[int, ...]] = {"os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)}
_CHANGES |= {f"os.{name}": (0,) for name in ("remove", "rmdir", "mkdir", "truncate", "chmod", "chown", "utime")}


def keep_files_unchanged(scratch: str) -> None:
    """For good, so call it only in a process that is thrown away, as `scratch` is."""
    written: dict[str, str] = {}  # from the user's path to the one in `scratch`

    def users_path(path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        real = os.path.join(os.path.realpath(folder), name)
        is_stream = real.startswith(("/dev/", "/proc/")) and not real.startswith("/dev/shm/")
        return None if is_stream or f"{real}/".startswith(f"{scratch}/") else real

    def open_aside(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if (real := users_path(file)) and set(mode) & set("wax"):
            written.setdefault(real, os.path.join(scratch, f"written-{len(written)}"))
        return open_file(written.get(real or "", file), mode, *args, **kwargs)

    def refuse_changes(event: str, arguments: tuple[Any, ...]) -> None:
        paths = [arguments[position] for position in _CHANGES.get(event, ())]
        if event == "open" and arguments[2] & _WRITES:
            paths = [arguments[0]]
        elif event in ("os.remove", "os.rmdir") and arguments[1] >= 0:  # as `shutil.rmtree` calls them
            paths = [os.path.join(os.path.realpath(f"/proc/self/fd/{arguments[1]}"), os.fsdecode(arguments[0]))]
        for path in filter(None, map(users_path, paths)):
            if event != "os.mkdir" or not os.path.isdir(path):
                raise PermissionError(f"Planning may not change {path}")

    def save_aside(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Torch opens a path from C++, where Python does not see it."""
        if users_path(f) is None:
            return save(obj, f, *args, **kwargs)
        with open(f, "wb") as stream:
            return save(obj, stream, *args, **kwargs)

    open_file, save = io.open, torch.save
    sys.dont_write_bytecode = True
    tempfile.tempdir = os.environ["TMPDIR"] = scratch
    builtins.open = io.open = open_aside  # type: ignore[assignment]
    # Hugging Face's datasets locks its cache even to read it. A process that changes nothing needs no lock.
    filelock.BaseFileLock.acquire = lambda lock, *_, **__: nullcontext(lock)  # type: ignore
    filelock.BaseFileLock.release = filelock.BaseFileLock.__exit__ = lambda *_, **__: None  # type: ignore
    filelock.BaseFileLock.__enter__ = lambda lock: lock  # type: ignore
    os.system = lambda command: 0  # its output cannot be read, so it is run only for its effects
    torch.save = save_aside  # type: ignore[assignment]
    sys.addaudithook(refuse_changes)
