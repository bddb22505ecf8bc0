"""Copy files and folders to an overlay's upper layer by hand, where the kernel will not.

[Note: Foreign files]

Before overlayfs changes a file, it copies the file and all the folders above it to the upper layer, with their owners.
A user who is not root has only their own user and group in their namespace. Any other id is foreign there, and the
copy fails with EOVERFLOW. That is common: think of /var/tmp, of /scratch/users/alice, and of a project whose files
belong to a group.

So we make those copies ourselves, as the user's own. The places where a script is likely to write are copied before
the overlay is mounted, which serves every writer. For the rest, `assist` asks just before Python changes a path.
"""

import os
import stat

_NOBODY = 65534
# How much is looked at, and how much is copied, before the script has asked for anything.
_MOST_ENTRIES, _MOST_BYTES = 256, 8 * 2**20


def likely_targets(folder: str, arguments: tuple[str, ...]) -> list[str]:
    """Real paths that the user may write to and that the script is told of, and the foreign ones just below them."""
    given = [folder, *(word.rpartition("=")[2] for word in arguments)]
    near = _writable_folders(given)
    named = _writable_folders(["/var/tmp", *(value for value in os.environ.values() if value.startswith("/"))])
    return [*near, *named, *(_foreign_below(near) if os.geteuid() else ())]


def _writable_folders(paths: list[str]) -> list[str]:
    """For each path, the last folder on the way to it that exists."""
    folders: dict[str, None] = {}
    for path in map(os.path.abspath, paths):
        while not os.path.isdir(f"{path}/.") and path != (parent := os.path.dirname(path)):
            path = parent
        if os.access(path, os.W_OK):
            folders[os.path.realpath(path)] = None
    return list(folders)


def _foreign_below(folders: list[str]) -> list[str]:
    found: list[str] = []
    waiting, entries, size = list(folders), 0, 0
    for folder in waiting:  # which grows, so that the search is breadth first
        try:
            for entry in os.scandir(folder):
                if (entries := entries + 1) > _MOST_ENTRIES:
                    return found
                status = entry.stat(follow_symlinks=False)
                if (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid()) or not os.access(entry, os.W_OK):
                    continue
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(entry.path)
                    found.append(entry.path)
                elif stat.S_ISREG(status.st_mode) and size + status.st_size <= _MOST_BYTES:
                    size += status.st_size
                    found.append(entry.path)
        except OSError:
            continue
    return found


def looks_foreign(path: str) -> bool:
    """Inside the namespace, every foreign id reads as nobody's."""
    status = os.lstat(path)
    return _NOBODY in (status.st_uid, status.st_gid) or (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def steps(folder: str, path: str) -> list[str]:
    """The paths on the way from a folder down to a path within it, without the folder."""
    return [] if path == folder else [*steps(folder, os.path.dirname(path)), path]


def copy(real: str, target: str, keep_contents: bool = True) -> None:
    """Copy a file, a link, or a folder without what is in it."""
    status = os.lstat(real)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(real), target)
        return
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
    elif keep_contents:
        with open(real, "rb") as source, open(target, "xb") as file:
            while chunk := source.read(2**20):
                file.write(chunk)
    else:
        os.mknod(target)
    mode = stat.S_IMODE(status.st_mode)
    if os.geteuid():
        # The copy is ours, so its owner gets the rights that we have to the real one.
        rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(real, right))
        mode = mode & ~stat.S_IRWXU | rights << 6
    else:
        try:  # noqa: SIM105  (contextlib is slow to import)
            os.chown(target, status.st_uid, status.st_gid)
        except OSError:
            pass  # in a container, the owner may be foreign to root too
    os.chmod(target, mode)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
