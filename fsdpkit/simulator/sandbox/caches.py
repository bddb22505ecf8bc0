"""Copy out of a sandbox the two things that are too slow to make again: downloads, and libraries' bytecode.

The variables that name a cache may point at any folder, also at one that holds the user's data. So a file is kept only
if it has the place and the name that a finished download has, and it never takes the place of another.
"""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import cache_from_source, source_from_cache

import fsdpkit

Changes = Sequence[tuple[str, str]]  # as in Sandbox.changes

_REPOSITORY = r"(models|datasets|spaces)--[^/]+"
_HUB_FILE = rf"{_REPOSITORY}/(blobs/[^/.]+|refs/.+|\.no_exist/.+|trees/\w+\.json)"
_HUB_LINK = rf"{_REPOSITORY}/snapshots/.+"
_LINK_TO_BLOB = r"(\.\./)+blobs/[^/.]+"


def keep_downloads(changes: Changes, folder: str) -> None:
    """Add finished downloads to the caches of Hugging Face and torch.hub. Relative paths start at `folder`."""

    def named(variable: str, default: str) -> str:
        return os.path.join(folder, os.path.expandvars(os.path.expanduser(os.environ.get(variable, default))))

    caches = named("XDG_CACHE_HOME", "~/.cache")
    hub = named("HF_HUB_CACHE", named("HUGGINGFACE_HUB_CACHE", named("HF_HOME", f"{caches}/huggingface") + "/hub"))
    for cache, select in ((hub, _from_hugging_face), (named("TORCH_HOME", f"{caches}/torch") + "/hub", _from_torch)):
        cache = os.path.realpath(cache)
        written = dict(_written(changes, cache))
        for name in select(written):
            if not os.path.lexists(target := os.path.join(cache, name)):
                _copy(written[name], target, replaces=False)


def _from_hugging_face(written: dict[str, str]) -> list[str]:
    """Files come before the links to them, so that a reader of the cache never finds a link that leads nowhere."""
    files = {name for name, path in written.items() if re.fullmatch(_HUB_FILE, name) and not os.path.islink(path)}
    links = []
    for name, path in written.items():
        if re.fullmatch(_HUB_LINK, name) and os.path.islink(path) and re.fullmatch(_LINK_TO_BLOB, os.readlink(path)):
            blob = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(path)))
            # The link is made last. A blob that is newer was written to by the script, and is no longer the download.
            if blob in written and os.lstat(written[blob]).st_mtime_ns > os.lstat(path).st_mtime_ns:
                files.discard(blob)
            else:
                links.append(name)
    return [*sorted(files), *links]


def _from_torch(written: dict[str, str]) -> list[str]:
    """Weights are in `checkpoints`, and each repository is a folder with a hubconf.py."""
    return [
        name
        for name, path in written.items()
        if not os.path.islink(path)
        and (re.fullmatch(r"checkpoints/[^/]+(?<!\.partial)", name) or f"{name.split('/')[0]}/hubconf.py" in written)
    ]


def keep_bytecode(changes: Changes) -> None:
    """Cache the bytecode of installed libraries, as any Python would, or torch may be compiled at every start."""
    if sys.dont_write_bytecode:
        return
    installed = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
    for library in {os.path.dirname(os.__file__), os.path.dirname(fsdpkit.__file__), *installed}:
        # PYTHONPYCACHEPREFIX moves bytecode to a tree of its own.
        cache = os.path.dirname(cache_from_source(f"{library}/module.py")) if sys.pycache_prefix else library
        for name, path in _written(changes, os.path.realpath(cache)):
            with contextlib.suppress(ValueError):  # not bytecode
                target = os.path.join(cache, name)
                if name.endswith(".pyc") and not os.path.islink(path) and os.path.isfile(source_from_cache(target)):
                    _copy(path, target, replaces=True)


def _written(changes: Changes, folder: str) -> Iterator[tuple[str, str]]:
    """Each file and link that was written under a real folder: its name from there, and where its contents are."""
    for real, copy in changes:
        deeper = max(real, folder, key=len)
        if os.path.commonpath([real, folder]) not in (real, folder):
            continue
        top = os.path.normpath(os.path.join(copy, os.path.relpath(deeper, real)))
        if _leaves(copy, top):
            continue
        for parent, _, names in os.walk(top):
            for path in (os.path.join(parent, name) for name in names):
                if os.path.islink(path) or os.path.isfile(path):  # overlayfs marks a deletion with a device
                    yield os.path.relpath(os.path.join(deeper, os.path.relpath(path, top)), folder), path


def _leaves(copy: str, path: str) -> bool:
    """Whether the way from `copy` down to `path` takes a link, which the script may have pointed anywhere."""
    return path != copy and (os.path.islink(path) or _leaves(copy, os.path.dirname(path)))


def _copy(source: str, target: str, replaces: bool) -> None:
    """The target appears whole or not at all. A cache that is full or read-only only costs the next run some time."""
    with contextlib.suppress(OSError):
        os.makedirs(parent := os.path.dirname(target), exist_ok=True)
        if os.path.islink(source):
            os.symlink(os.readlink(source), target)
            return
        with tempfile.TemporaryDirectory(prefix=".fsdpkit-", dir=parent) as staging:
            # Unlike a rename, a link fails if someone else has just made the target.
            (os.replace if replaces else os.link)(shutil.copy(source, staging), target)
