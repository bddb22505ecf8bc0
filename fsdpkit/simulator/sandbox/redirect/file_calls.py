"""Send Python's file functions through the redirected tree."""

import builtins
import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from os import getcwd as real_getcwd
from os import lstat as real_lstat
from typing import Any

from fsdpkit.simulator.process.link import SCRATCH
from fsdpkit.simulator.process.patching import also_where_imported, around
from fsdpkit.simulator.sandbox.redirect.tree import Entry, Tree
from fsdpkit.simulator.settings import FILES_FOLDER

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_tree = Tree(f"{SCRATCH}/{FILES_FOLDER}", SCRATCH)
_opened: dict[int, str] = {}  # by descriptor, for calls that give a path relative to one


def _absolute(path: Any, folder: int | None) -> str:
    name = os.fsdecode(path)
    if not name:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if name.startswith("/"):
        return name
    return f"{_tree.as_seen(real_getcwd()) if folder is None else _opened[folder]}/{name}"


def _find(path: Any, folder: int | None = None, follow: bool = True) -> Entry:
    return _tree.find(_absolute(path, folder), follow)


def for_reading(path: Any, folder: int | None = None, follow: bool = True) -> str:
    return _absolute(path, folder) if _tree.is_blank else _find(path, folder, follow).actual


def for_writing(path: Any, keep_contents: bool = False) -> str:
    return _tree.writable(_find(path), keep_contents)


def _redirect(name: str) -> Callable[[Callable[..., Any]], None]:
    """Like `around`, for a function of `os` that starts with a path. Its errors name the path as it was given."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(os, name)

        @around(os, name)
        def redirected(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not args:
                args = (kwargs.pop("src" if "src" in kwargs else "path", None),)
            if isinstance(args[0], int) and name not in ("listdir", "scandir", "chdir"):
                return original(*args, **kwargs)
            try:
                return replacement(original, *args, **kwargs)
            except OSError as error:
                error.filename = os.fspath(args[0]) if isinstance(args[0], os.PathLike) else args[0]
                raise

        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in abilities:
                abilities.add(redirected)

    return install


def _os_open(original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
    if flags & _WRITES:
        entry = _find(path, dir_fd, follow)
        if flags & os.O_EXCL and flags & os.O_CREAT and entry.mode is not None:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        actual = _tree.writable(entry, keep_contents=not flags & os.O_TRUNC)
    else:
        actual = for_reading(path, dir_fd, follow)
    descriptor = original(actual, flags, mode)
    _opened[descriptor] = _absolute(path, dir_fd)
    return descriptor


def _open(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 7 and kwargs.get("opener") is None:  # an opener of the caller's calls os.open by itself
        kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    return original(file, *args, **kwargs)


def _looking(follows: bool) -> Callable[..., Any]:
    def look(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        return original(for_reading(path, dir_fd, kwargs.get("follow_symlinks", follows)), *args, **kwargs)

    return look


def _changing(follows: bool) -> Callable[..., Any]:
    def change(original: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        entry = _find(path, dir_fd, kwargs.get("follow_symlinks", follows))
        return original(_tree.writable(entry), *args, **kwargs)

    return change


def _removing(as_folder: bool) -> Callable[..., Any]:
    return lambda _, path, *, dir_fd=None: _tree.remove(_find(path, dir_fd, follow=False), as_folder)


def _rename(_: Any, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
    _tree.move(_find(src, src_dir_fd, follow=False), _find(dst, dst_dir_fd, follow=False))


def _symlink(original: Any, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
    original(src, _tree.writable(_find(dst, dir_fd, follow=False)))


def _link(original: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any) -> None:
    original(_tree.writable(_find(src, src_dir_fd)), _tree.writable(_find(dst, dst_dir_fd, follow=False)))


def _folder(path: Any) -> Entry:
    return _find("." if path is None else _opened.get(path, f"/dev/fd/{path}") if isinstance(path, int) else path)


def _chdir(original: Any, path: Any) -> None:
    entry = _folder(path)
    # Stay among the real files where we can, for libraries that read them from C.
    original(entry.path if entry.shows_real and os.path.isdir(entry.path) and _is_real(entry.path) else entry.actual)


def _is_real(path: str) -> bool:
    try:
        return bool(real_lstat(path))
    except OSError:
        return False


def _is_untouched(folder: Entry) -> bool:
    return folder.actual == folder.path or not folder.is_folder


def _listdir(original: Any, path: Any) -> list[Any]:
    folder = _folder(path)
    names = original(folder.actual) if _is_untouched(folder) else list(_tree.children(folder))
    return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names


class _Listed:
    """Stands in for os.DirEntry, which cannot be made from Python."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(_tree.find(self._absolute, follow_symlinks).mode or 0)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(_tree.find(self._absolute, follow_symlinks).mode or 0)

    def is_symlink(self) -> bool:
        return os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing:
    def __init__(self, entries: list[_Listed]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close


def _scandir(original: Any, path: Any) -> Any:
    folder = _folder(path)
    prefix = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
    if folder.actual == folder.path and prefix and _is_real(prefix):
        return original(path)
    names = os.listdir(path)
    return _Listing([_Listed(name, os.path.join(prefix, name), f"{folder.path}/{os.fsdecode(name)}") for name in names])


_CALLS: dict[Callable[..., Any], str] = {
    _os_open: "open",
    _looking(follows=True): "stat access statvfs listxattr getxattr",
    _looking(follows=False): "lstat readlink",
    _changing(follows=True): "chmod chown utime truncate setxattr removexattr",
    _changing(follows=False): "mkdir mkfifo lchown",
    _removing(as_folder=False): "remove unlink",
    _removing(as_folder=True): "rmdir",
    _rename: "rename replace",
    _symlink: "symlink",
    _link: "link",
    _chdir: "chdir",
    _listdir: "listdir",
    _scandir: "scandir",
}


def install() -> None:
    with also_where_imported():
        for replacement, names in _CALLS.items():
            for name in filter(vars(os).__contains__, names.split()):  # some exist on Linux alone
                _redirect(name)(replacement)
        around(os, "getcwd")(lambda original: _tree.as_seen(original()))
        builtins.open = around(io, "open")(_open)
