"""A checkpoint's folder: how a save becomes the current one in a single rename, and how damage is noticed.

    checkpoint/fsdpkit.json         names the current save, with the size and checksum of each of its files
    checkpoint/fsdpkit-shards-7/    that save

Nothing else in the folder is touched, so the user may keep logs and other files there.
"""

import dataclasses
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.distributed.ranks import on_every_rank, on_first_rank, rank_and_count

FORMAT_VERSION = 1
MANIFEST = "fsdpkit.json"
_SAVE = re.compile(r"fsdpkit-shards-(\d+)")  # these get deleted, so no user should think of the name
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Manifest:
    format: int
    save: str  # the folder of the current save
    ranks: int
    parts: dict[str, str]  # the kind of each thing that was saved, by its keyword
    configs: dict[str, Any]  # of the Hugging Face models among those, for an export
    files: dict[str, list[int]]  # the bytes and the CRC-32 of each


def write_checkpoint(
    folder: Path, write: Callable[[Path], None], parts: dict[str, str], configs: dict[str, Any]
) -> None:
    """A collective. `write` fills the new save's folder, and the earlier save goes only once that is on disk."""
    data = on_first_rank(lambda: _begin(folder))
    try:
        on_every_rank(lambda: _refuse_unshared(data))
        write(data)
        rank, ranks = rank_and_count()
        names = on_first_rank(lambda: sorted(file.name for file in data.iterdir()))
        shares = on_every_rank(lambda: {name: _measure(data / name) for name in names[rank::ranks]})
    except (OSError, CheckpointException, FsdpkitError) as error:
        on_first_rank(lambda: shutil.rmtree(data if data.parent == folder else data.parent, ignore_errors=True))
        raise FsdpkitError(f"Could not save to {folder}, and left it as it was. {_cause(error)}") from error
    files = {name: measures for share in shares for name, measures in share.items()}
    on_first_rank(lambda: _commit(folder, data, Manifest(FORMAT_VERSION, data.name, ranks, parts, configs, files)))


def open_checkpoint(folder: Path) -> Manifest:
    """A collective. The manifest, once every file is known to be as it was written."""
    manifest = on_every_rank(lambda: _read_manifest(folder))[0]
    rank, ranks = rank_and_count()
    on_every_rank(lambda: _refuse_damage(folder, manifest, sorted(manifest.files)[rank::ranks]))
    return manifest


def write_durably(file: Path, write: Callable[[Path], object]) -> None:
    """Replace `file` by what `write` puts at the path that it is given, or leave it as it was."""
    partial = _partial(file)
    try:
        write(partial)
        _flush(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    _flush(file.parent)


def move_files(source: Path, target: Path) -> None:
    """Empty `source`, if there is one, into `target`. No file is replaced before all are on disk."""
    files = [file for file in source.rglob("*") if file.is_file()]
    for file in files:
        _flush(file)
        (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
    for file in files:
        file.replace(target / file.relative_to(source))
    shutil.rmtree(source, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _begin(folder: Path) -> Path:
    if folder.is_file():
        raise FsdpkitError(f"{folder} is a file, and a checkpoint is a folder. Save to another path.")
    # A first save is made aside, so that a script may take the folder's existence as a reason to resume.
    home = folder if folder.exists() else _partial(folder)
    try:
        home.mkdir(parents=True, exist_ok=True)
        if not (home / MANIFEST).exists() or home != folder:
            _remove_saves(home, but=None)
        elif current := _current_save(folder):
            _remove_saves(home, but=current)  # what killed saves left would fill the disk
        data = home / f"fsdpkit-shards-{max(_saves(home).values(), default=0) + 1}"
        data.mkdir()
    except OSError as error:
        raise FsdpkitError(f"Could not save to {folder}. {_cause(error)}") from error
    return data


def _commit(folder: Path, data: Path, manifest: Manifest) -> None:
    _flush(data)
    text = json.dumps(dataclasses.asdict(manifest), indent=1) + "\n"
    write_durably(data.parent / MANIFEST, lambda file: file.write_text(text))
    if data.parent != folder:
        data.parent.rename(folder)
        _flush(folder.parent)
    _remove_saves(folder, but=manifest.save)


def _current_save(folder: Path) -> str | None:
    try:
        return _read_manifest(folder).save
    except FsdpkitError:
        return None


def _saves(folder: Path) -> dict[str, int]:
    return {entry.name: int(match[1]) for entry in folder.iterdir() if (match := _SAVE.fullmatch(entry.name))}


def _remove_saves(folder: Path, but: str | None) -> None:
    for name in _saves(folder).keys() - {but}:
        shutil.rmtree(folder / name, ignore_errors=True)


def _refuse_unshared(data: Path) -> None:
    if not data.is_dir():
        raise FsdpkitError(f"Rank {rank_and_count()[0]} does not see it. Save to a file system that all ranks share.")


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    if isinstance(error, FsdpkitError):
        return str(error)
    return f"{type(error).__name__}: {error}. Check that the folder is writable and has room for a second checkpoint."


def _read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise FsdpkitError(f"{folder} {problem}. Give the path of a checkpoint that fsdpkit.save() wrote.")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if (version := fields["format"]) == FORMAT_VERSION:
            return Manifest(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from error
    raise FsdpkitError(f"{folder} has format {version!r}, and this fsdpkit reads {FORMAT_VERSION}. Upgrade it.")


def _refuse_damage(folder: Path, manifest: Manifest, names: list[str]) -> None:
    for name in names:
        file, (size, checksum) = folder / manifest.save / name, manifest.files[name]
        if not file.is_file():
            raise _damaged(folder, f"{manifest.save}/{name} is missing")
        if (found := file.stat().st_size) != size:
            raise _damaged(folder, f"{manifest.save}/{name} has {found:,} bytes, not {size:,}")
        if _measure(file)[1] != checksum:
            raise _damaged(folder, f"{manifest.save}/{name} has changed since it was written")


def _damaged(folder: Path, how: str) -> FsdpkitError:
    return FsdpkitError(f"{folder} is damaged: {how}. Copy it again, or resume from an earlier checkpoint.")


def _measure(file: Path) -> list[int]:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return [stream.tell(), checksum]


def _flush(path: Path) -> None:
    """A rename may reach the disk before the data that it names, unless that is forced there first."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
