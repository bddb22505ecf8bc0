"""Look at real files from outside a rehearsal."""

import os
from pathlib import Path


def snapshot(*folders):
    """Any change to a file, even one that is undone, moves its ctime."""
    paths = [path for folder in folders for path in (Path(folder), *Path(folder).rglob("*"))]
    return {path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in paths}


def give(folder, user, group=None):
    for path in (folder, *folder.rglob("*")) if user else ():
        os.lchown(path, user, group or user)
