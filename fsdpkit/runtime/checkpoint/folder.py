"""The folder that `fsdpkit.save` writes: how a save becomes the current one, and how damage is noticed.

    checkpoint/fsdpkit.json         names the current save, with the size and checksum of each of its files
    checkpoint/fsdpkit-shards-7/    that save

Replacing `fsdpkit.json` completes a save. The files that the replaced one listed are then deleted, and no others.
"""

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.journal import Change, stays_inside
from fsdpkit.runtime.distributed.ranks import on_every_rank, rank_and_count

FORMAT_VERSION = 1
MANIFEST = "fsdpkit.json"
UNNUMBERED = "fsdpkit-shards"  # the save's folder in a draft
_SAVE = re.compile(rf"{UNNUMBERED}-(\d+)")
_FILE_OF_A_RANK = re.compile(r"__\d+_\d+\.distcp|(objects|random)-\d+\.pt")
_CHUNK_BYTES = 2**22

Measures = dict[str, list[int]]  # the bytes and the CRC-32 of each file, by its name


@dataclass(frozen=True)
class Manifest:
    format: int
    save: str  # the folder of the current save
    ranks: int
    parts: dict[str, str]  # the kind of each thing that was saved, by its keyword
    configs: dict[str, Any]  # of the Hugging Face models among those, for an export
    files: Measures


def arrange_save(manifest: Manifest, draft: Path, folder: Path) -> Change:
    """Number the drafted save and write its manifest. The files that `manifest` lacks are measured here."""
    numbers = [int(match[1]) for entry in folder.glob("*") if (match := _SAVE.fullmatch(entry.name))]
    data = (draft / UNNUMBERED).rename(draft / f"{UNNUMBERED}-{max(numbers, default=0) + 1}")
    names = [file.relative_to(data).as_posix() for file in sorted(data.rglob("*")) if file.is_file()]
    files = {name: measure(data / name) for name in names if name not in manifest.files} | manifest.files
    manifest = dataclasses.replace(manifest, save=data.name, files=files)
    (draft / MANIFEST).write_text(json.dumps(dataclasses.asdict(manifest), indent=1) + "\n")
    return Change(move=(data.name, MANIFEST), remove=_replaced_files(folder))


def open_checkpoint(folder: Path) -> Manifest:
    """A collective. The manifest, once every file is known to be as it was written."""
    manifest = on_every_rank(lambda: _read_manifest(folder))[0]
    rank, ranks = rank_and_count()
    on_every_rank(lambda: _refuse_damage(folder, manifest, sorted(manifest.files)[rank::ranks]))
    return manifest


def measure(file: Path) -> list[int]:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return [stream.tell(), checksum]


def _replaced_files(folder: Path) -> tuple[str, ...]:
    """Without a manifest that can be read, the saves in the folder may be all that someone has, so they stay."""
    try:
        current = _read_manifest(folder)
    except FsdpkitError:
        return ()
    names = [f"{current.save}/{name}" for name in current.files]
    # A save that was cut off before its metadata can never be loaded. It would have the next number.
    successor = f"{UNNUMBERED}-{int(current.save.rpartition('-')[2]) + 1}"
    left = [file.name for file in (folder / successor).glob("*")]
    if all(map(_FILE_OF_A_RANK.fullmatch, left)):
        names += [f"{successor}/{name}" for name in left]
    # A link leads to a save that lives elsewhere, and that this one does not replace.
    return tuple(name for name in names if not (folder / name.partition("/")[0]).is_symlink())


def _read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise FsdpkitError(f"{folder} {problem}. Give the path of a checkpoint that fsdpkit.save() wrote.")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if (version := fields["format"]) == FORMAT_VERSION:
            manifest = Manifest(**fields)
            if not _SAVE.fullmatch(manifest.save) or not all(map(stays_inside, manifest.files)):
                raise ValueError("it names files outside its save")
            return manifest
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
        if measure(file)[1] != checksum:
            raise _damaged(folder, f"{manifest.save}/{name} has changed since it was written")


def _damaged(folder: Path, how: str) -> FsdpkitError:
    return FsdpkitError(f"{folder} is damaged: {how}. Copy it again, or resume from an earlier checkpoint.")
