"""Put together a copy-on-write view of every file system, and make it the root of this mount namespace.

[Note: The view]

An overlay shows a real folder, its lower layer, and sends every change to an upper layer in our temporary folder.
It does not reach into the file systems that are mounted below that folder, so each of those gets an overlay too.

For root, that is all. In a user namespace the kernel refuses a lower layer that has mounts below it, since the overlay
would uncover what they hide, and "/" always has some. Such a folder is split: it is replaced by a folder of ours, in
which each subfolder gets an overlay or is split in turn.

    /                 split, because of /proc and /home/alice/data
    /usr              overlay
    /home/alice       split: a folder of ours, with copies of its small files
    /home/alice/code  overlay
    /home/alice/data  overlay, of another file system

Whatever gets no overlay and no copy is pinned: it is shown read-only. That is so for /dev and /sys, for file systems
that overlayfs does not take, and for the large files of a split folder. The only writable mounts of anything real
are /proc and the scratch folder, so an oversight here makes a write fail and does not let it through.
"""

import errno
import os
import stat
from collections.abc import Callable

from fsdpkit.simulator.sandbox.overlay import layers, mounts
from fsdpkit.simulator.sandbox.overlay.layers import is_within
from fsdpkit.simulator.sandbox.overlay.requests import CHANGE, REMOVE, TRUNCATE

_UPPER_LAYER_KINDS = ("ext4", "xfs", "btrfs", "f2fs", "tmpfs")  # not NFS, nor a container's own overlay
_MOST_SUBFOLDERS = 128  # of a split folder, that get an overlay before the script asks. Each delays the start
_BYTES_AT_WORK, _BYTES_ELSEWHERE = 64 * 2**20, 2**20  # that are copied of a split folder's files


class View:
    def __init__(self, temporary: str, folder: str, targets: list[str]) -> None:
        """The script will start in `folder`, and is likely to write to `targets`."""
        self._temporary, self._folder, self._targets = temporary, folder, targets
        self._kinds = mounts.kinds()
        self._store = f"{temporary}/layers"
        self._read_only = f"{self._store}/real"  # every real file, read-only
        self._root = f"{self._store}/view"
        self._uppers: dict[str, str] = {}  # by the real folder, for overlays and split folders
        self._split: set[str] = set()
        self._pinned: set[str] = set()  # only to save time, so `prepare` may still cover or copy them
        self._count = 0
        self._options = self._open_store()
        self._is_privileged = self._options != "userxattr"

    @property
    def needs_assistance(self) -> bool:
        return bool(self._split or self._pinned) or not self._is_privileged

    def changes(self) -> list[tuple[str, str]]:
        return list(self._uppers.items())

    def build(self, scratch: str) -> None:
        for folder in (self._read_only, self._root):
            os.mkdir(folder)
        mounts.bind("/", self._read_only)
        mounts.make_read_only(self._read_only)
        self._show("/")
        if self._uppers.keys() <= self._split:
            raise OSError(errno.ENODEV, "overlayfs cannot be mounted")
        if os.access(self._folder, os.W_OK) and not self._is_covered(self._folder):
            raise OSError(errno.EINVAL, f"overlayfs does not take the file system of {self._folder}")
        mounts.bind("/proc", f"{self._root}/proc")
        # Through an overlay, a socket does not lead to its server, and looking up a user or a host may need one.
        for path in map(os.path.realpath, mounts.sockets()):
            if not is_within(path, self._temporary) and _is_socket(path):
                self._try(self._pin, path)
        mounts.tmpfs(self._root + self._temporary)  # hides the layers from a script that walks through /tmp
        os.mkdir(self._root + scratch)
        mounts.bind(scratch, self._root + scratch)
        # A process that joins the namespace starts at the top mount of "/". We keep our root, and so the real files.
        os.chdir(self._root)
        mounts.move(".", "/")
        self._root = "."

    def _open_store(self) -> str:
        """Find a place for upper layers, and return the option with which overlayfs can keep its marks there."""
        os.mkdir(self._store)
        mount_point = max((point for point in self._kinds if is_within(self._store, point)), key=len, default="")
        if self._kinds.get(mount_point) in _UPPER_LAYER_KINDS and (options := _marking_option(self._store)):
            return options
        mounts.tmpfs(self._store)
        if options := _marking_option(self._store):
            return options
        raise OSError(errno.ENOTSUP, f"overlayfs cannot keep changes in {os.path.dirname(self._temporary)}")

    def _show(self, path: str, is_visible: bool = False) -> None:
        """Put a real folder in the view. With `is_visible`, it is there already, read-only."""
        below = [point for point in self._kinds if point != path and is_within(point, path)]
        is_kernels = path in ("/proc", "/sys", "/dev") or self._kinds.get(path) == "autofs"
        is_changeable = not is_kernels and os.access(path, os.X_OK) and not os.statvfs(path).f_flag & os.ST_RDONLY
        if is_changeable and (self._is_privileged or not below) and self._try(self._overlay, path):
            is_visible = False
        elif is_changeable and below:
            self._split_up(path, below, is_visible)
            return
        elif not is_visible:
            self._pin(path)
            is_visible = True
        if path in ("/proc", "/sys"):
            return
        for point in below:
            if not any(other != point and is_within(point, other) for other in below):
                self._try(self._show_mount, point, is_visible)

    def _show_mount(self, point: str, is_visible: bool) -> None:
        if self._kinds[point] in ("devpts", "mqueue", "hugetlbfs"):
            return  # these are in /dev, which is visible
        if self._kinds[point] == "autofs" or os.path.isdir(point):
            self._show(point, is_visible)
        elif not is_visible:  # a container is often given single files
            self._pin_file(point)
            if point in self._pinned and is_within(point, self._folder) and _size_of_copy(point) <= _BYTES_AT_WORK:
                self._unpin(point, keep_contents=True)

    def _overlay(self, path: str) -> None:
        upper = self._new_upper(path)
        os.mkdir(work := f"{upper}-work")
        for target in self._targets:
            if is_within(target, path) and not self._is_privileged:
                self._try(_copy_up, path, upper, layers.steps(path, target), True)  # see [Note: Foreign files]
        mounts.overlay(path, upper, work, self._root + path, self._options)
        self._uppers[path] = upper

    def _split_up(self, path: str, below: list[str], is_visible: bool) -> None:
        wanted = [each for each in (*below, *self._targets) if each != path and is_within(each, path)]
        leading = {layers.steps(path, each)[0] for each in wanted}
        try:
            entries = {entry.path: entry.is_dir(follow_symlinks=False) for entry in os.scandir(path)}
        except PermissionError:  # as with a /home that can be passed through and not listed
            entries = {name: os.path.isdir(name) for name in leading}
        folders = {name for name, is_folder in entries.items() if is_folder}
        is_replaced = os.access(path, os.R_OK | os.W_OK)
        if is_replaced:
            self._replace(path, folders, [name for name in entries if name not in folders])
        elif not is_visible:
            self._pin(path)
        likely = leading | set(sorted(folders - leading, key=_likelihood)[-_MOST_SUBFOLDERS:])
        for folder in sorted(folders):
            if folder in likely:
                self._try(self._show, folder, not is_replaced)
            elif not is_replaced or self._try(self._pin, folder):
                self._pinned.add(folder)

    def _replace(self, path: str, folders: set[str], files: list[str]) -> None:
        upper = self._new_upper(path)
        mounts.bind(upper, self._root + path)
        self._uppers[path] = upper
        self._split.add(path)
        for folder in folders:
            os.mkdir(self._root + folder)
        room = _BYTES_AT_WORK if is_within(path, self._folder) else _BYTES_ELSEWHERE
        for size, file in sorted((_size_of_copy(file), file) for file in files):
            if size <= room and self._try(layers.copy, file, self._root + file):
                room -= int(size)
            else:
                os.mknod(self._root + file)
                self._try(self._pin_file, file)

    def _new_upper(self, path: str) -> str:
        self._count += 1
        layers.copy(path, upper := f"{self._store}/{self._count}")
        return upper

    def _pin(self, path: str) -> None:
        mounts.bind(self._read_only + path, self._root + path)

    def _pin_file(self, path: str) -> None:
        self._pin(path)
        if os.path.isfile(path) and not os.statvfs(path).f_flag & os.ST_RDONLY:
            self._pinned.add(path)

    @staticmethod
    def _try(step: Callable[..., object], *arguments: object) -> bool:
        """A folder that cannot be reached, or is gone by now, must not keep the script from the others."""
        try:
            step(*arguments)
        except OSError:
            return False
        return True

    def _layer_of(self, path: str) -> str | None:
        return max((folder for folder in self._uppers if is_within(path, folder)), key=len, default=None)

    def _is_covered(self, path: str) -> bool:
        return not os.statvfs(self._root + path).f_flag & os.ST_RDONLY

    def prepare(self, path: str, intent: str) -> None:
        """Make it possible to change a path, where the limits of a user namespace are in the way."""
        if not path.startswith("/") or is_within(path, "/proc") or is_within(path, self._temporary):
            return
        for pinned in [step for step in layers.steps("/", path) if step in self._pinned]:
            self._unpin(pinned, keep_contents=intent == CHANGE)
        if intent == REMOVE and path in self._uppers and os.path.dirname(path) in self._split:
            if not os.listdir(self._root + path):
                mounts.unmount(self._root + path)  # a mount point cannot be removed
                del self._uppers[path]
        elif (layer := self._layer_of(path)) and layer not in self._split and not self._is_privileged:
            self._copy_foreign(layer, os.path.dirname(path) if intent == REMOVE and path != layer else path, intent)

    def _unpin(self, path: str, keep_contents: bool) -> None:
        self._pinned.remove(path)
        is_folder = os.path.isdir(path)
        is_mounted = not is_folder or os.path.dirname(path) in self._split
        if is_mounted:
            mounts.unmount(self._root + path)
        if is_folder:
            self._show(path, is_visible=not is_mounted)
        else:
            os.unlink(self._root + path)
            layers.copy(path, self._root + path, keep_contents or not os.access(path, os.W_OK))

    def _copy_foreign(self, layer: str, path: str, intent: str) -> None:
        """See [Note: Foreign files]."""
        upper = self._uppers[layer]
        missing = [
            step
            for step in layers.steps(layer, path)
            if os.path.lexists(self._root + step) and not os.path.lexists(_in_upper(layer, upper, step))
        ]
        if not missing or not self._is_covered(os.path.dirname(missing[-1])):
            return
        # The kernel copies the folders that it can, since one of them may be in use. This chown changes nothing else.
        while missing and os.path.isdir(missing[0]) and self._try(os.lchown, self._root + missing[0], -1, -1):
            del missing[0]
        if missing and (os.path.isdir(missing[0]) or layers.looks_foreign(missing[0])):
            # overlayfs makes no promise about a layer that is changed behind its back, but it never writes to the
            # lower one. At worst it overlooks the copy, and the script's call fails as it would have.
            _copy_up(layer, upper, missing, keep_contents=intent != TRUNCATE or not os.access(path, os.W_OK))
            mounts.forget_lookups(self._root + layer)


def _in_upper(layer: str, upper: str, path: str) -> str:
    return os.path.join(upper, os.path.relpath(path, layer))


def _copy_up(layer: str, upper: str, paths: list[str], keep_contents: bool) -> None:
    for path in paths:
        is_special = not (os.path.isdir(path) or os.path.isfile(path) or os.path.islink(path))
        if not is_special and not os.path.lexists(target := _in_upper(layer, upper, path)):
            layers.copy(path, target, keep_contents)


def _marking_option(folder: str) -> str | None:
    """overlayfs marks folders with extended attributes. Only with root's kind can it rename a real folder."""
    for kind, option in (("trusted", "redirect_dir=on"), ("user", "userxattr")):
        try:
            os.setxattr(folder, f"{kind}.fsdpkit", b"")
        except OSError:
            continue
        return option
    return None


def _likelihood(folder: str) -> tuple[bool, float]:
    """A script is most likely to write where it may, and where something was written lately."""
    try:
        return os.access(folder, os.W_OK), os.lstat(folder).st_mtime
    except OSError:
        return False, 0


def _size_of_copy(path: str) -> float:
    """Infinite for what cannot be copied, such as a socket."""
    try:
        status = os.lstat(path)
    except OSError:
        return float("inf")
    return 0 if stat.S_ISLNK(status.st_mode) else status.st_size if stat.S_ISREG(status.st_mode) else float("inf")


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:
        return False
