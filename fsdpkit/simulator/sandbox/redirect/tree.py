"""A copy-on-write view of the file system, in Python: changes go to a scratch tree, and reads see both.

The scratch tree mirrors absolute paths. A marker file beside a name hides the real entry of that name.
All state is on disk, so that every rank sees the same files.
"""

import errno
import os
import stat
from dataclasses import dataclass

# The functions as they were before `file_calls` redirected them.
from os import chmod, close, listdir, lstat, mkdir, readlink, rename, rmdir, symlink, unlink, utime
from os import open as open_descriptor

_MARKER = ".fsdpkit-deleted."
_MOST_LINKS = 40
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_FILES_AMONG_THEM = "/dev/shm/"


@dataclass(frozen=True)
class Entry:
    path: str  # as the script sees it, with links resolved
    actual: str  # where it is, or where it would be made
    mode: int | None  # None if there is nothing
    shows_real: bool  # whether the real entry of this path is still part of the view

    @property
    def is_folder(self) -> bool:
        return self.mode is not None and stat.S_ISDIR(self.mode)


def _mode(path: str) -> int | None:
    try:
        return lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Tree:
    def __init__(self, root: str, scratch: str) -> None:
        """`scratch`, which holds `root`, is the one folder whose files are changed where they are."""
        self.root, self._scratch = root, f"{scratch}/"
        os.makedirs(root, exist_ok=True)
        self._changed = False

    @property
    def is_blank(self) -> bool:
        """True while imports run, mostly: their thousands of reads then need no walk."""
        self._changed = self._changed or bool(listdir(self.root))
        return not self._changed

    def is_exempt(self, path: str) -> bool:
        is_kernels = path.startswith(_NOT_FILES) and not f"{path}/".startswith(_FILES_AMONG_THEM)
        return is_kernels or f"{path}/".startswith(self._scratch)

    def as_seen(self, actual: str) -> str:
        return actual[len(self.root) :] or "/" if (actual + "/").startswith(self.root + "/") else actual

    def find(self, absolute: str, follow: bool = True) -> Entry:
        """Walk the path as the kernel would, through both trees."""
        names = absolute.split("/")[::-1]
        trail = [Entry("", self.root, stat.S_IFDIR, True)]
        links = 0
        while names:
            name, parent = names.pop(), trail[-1]
            if name in ("", "."):
                continue
            if name == "..":
                del trail[max(1, len(trail) - 1) :]
                continue
            path = f"{parent.path}/{name}"
            if path == "/proc" or (parent.path == "/dev" and name != "shm"):  # their links lead to pipes and terminals
                path = "/".join([path, *reversed(names)])
                return Entry(path, path, _mode(path), True)
            entry = self._child(parent, name)
            if entry.mode is not None and stat.S_ISLNK(entry.mode) and (follow or names):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, absolute)
                target = readlink(entry.actual)
                names += target.split("/")[::-1]
                if target.startswith("/"):
                    del trail[1:]
            else:
                trail.append(entry)
        return trail[-1] if trail[-1].path else Entry("/", "/", stat.S_IFDIR, True)

    def _child(self, parent: Entry, name: str) -> Entry:
        path = f"{parent.path.rstrip('/')}/{name}"
        copy, shows_real = self.root + path, parent.shows_real
        if self.is_exempt(path):
            return Entry(path, path, _mode(path), True)
        if parent.actual != parent.path or parent.path == "/":
            shows_real = shows_real and _mode(self._marker(path)) is None
            if (mode := _mode(copy)) is not None:
                return Entry(path, copy, mode, shows_real)
        mode = _mode(path) if shows_real else None
        return Entry(path, copy if mode is None else path, mode, shows_real)

    def _marker(self, path: str) -> str:
        folder, name = os.path.split(path)
        return f"{self.root}{folder}/{_MARKER}{name}"

    def children(self, folder: Entry) -> dict[str, Entry]:
        names = set(listdir(folder.actual))
        if folder.shows_real and stat.S_ISDIR(_mode(folder.path) or 0):
            names.update(listdir(folder.path))
        entries = {name: self._child(folder, name) for name in sorted(names) if not name.startswith(_MARKER)}
        return {name: entry for name, entry in entries.items() if entry.mode is not None}

    def writable(self, entry: Entry, keep_contents: bool = True) -> str:
        """Where to write the entry, once its folders and, if asked, its contents have been copied there."""
        if self.is_exempt(entry.path):
            return entry.path
        copy = self.root + entry.path
        if entry.mode is None:
            parent = self.find(os.path.dirname(entry.path))
            if not parent.is_folder:
                raise _error(errno.ENOENT if parent.mode is None else errno.ENOTDIR, entry.path)
            self.writable(parent)
        elif entry.actual == entry.path != "/":
            self.writable(self.find(os.path.dirname(entry.path)))
            _copy(entry.path, copy, entry.mode, keep_contents)
        return copy

    def remove(self, entry: Entry, as_folder: bool) -> None:
        if entry.mode is None:
            raise _error(errno.ENOENT, entry.path)
        if as_folder != entry.is_folder:
            raise _error(errno.ENOTDIR if as_folder else errno.EISDIR, entry.path)
        if as_folder and self.children(entry):
            raise _error(errno.ENOTEMPTY, entry.path)
        self._require_disposable(entry)
        self._hide(entry)
        if entry.actual == entry.path and not self.is_exempt(entry.path):
            return
        if as_folder:
            for marker in listdir(entry.actual):
                unlink(f"{entry.actual}/{marker}")
        (rmdir if as_folder else unlink)(entry.actual)

    def move(self, source: Entry, target: Entry) -> None:
        if source.mode is None:
            raise _error(errno.ENOENT, source.path)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise _error(errno.EINVAL, target.path)
        if target.mode is not None and source.is_folder != target.is_folder:
            raise _error(errno.EISDIR if target.is_folder else errno.ENOTDIR, target.path)
        self._require_disposable(source)
        self._require_disposable(target)
        if target.is_folder:
            self.remove(target, as_folder=True)
            target = self.find(target.path, follow=False)
        rename(self._whole_copy(source), self.writable(target, keep_contents=False))
        self._hide(source)
        self._hide(target)

    def _require_disposable(self, entry: Entry) -> None:
        """Root could otherwise remove /dev/null, by saving to it with a rename."""
        if self.is_exempt(entry.path) and not entry.path.startswith(self._scratch):
            raise _error(errno.EACCES, entry.path)

    def _whole_copy(self, entry: Entry) -> str:
        copy = self.writable(entry)
        if entry.is_folder and not self.is_exempt(entry.path):
            for child in self.children(self.find(entry.path)).values():
                self._whole_copy(child)
        return copy

    def _hide(self, entry: Entry) -> None:
        if not self.is_exempt(entry.path) and _mode(entry.path) is not None:
            self.writable(self.find(os.path.dirname(entry.path)))
            close(open_descriptor(self._marker(entry.path), os.O_CREAT | os.O_WRONLY))


def _copy(real: str, copy: str, mode: int, keep_contents: bool) -> None:
    try:
        if stat.S_ISDIR(mode):
            mkdir(copy)
        elif stat.S_ISLNK(mode):
            symlink(readlink(real), copy)
        else:
            with os.fdopen(open_descriptor(copy, os.O_CREAT | os.O_EXCL | os.O_WRONLY), "wb") as target:
                if keep_contents and stat.S_ISREG(mode):
                    with os.fdopen(open_descriptor(real, os.O_RDONLY), "rb") as source:
                        while chunk := source.read(2**20):
                            target.write(chunk)
            chmod(copy, stat.S_IMODE(mode))
            utime(copy, ns=(lstat(real).st_atime_ns, lstat(real).st_mtime_ns))
    except FileExistsError:
        pass  # another rank was first
