"""Publish checkpoints that are in another library's format: one file, or a folder of files side by side.

A folder of training state also gets a record, `.fsdpkit-files.json`. It tells the next save which files are the
earlier save's, and tells a load whether all of them are there.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.drafts import drafting, drafting_on_each_file_system
from fsdpkit.runtime.checkpoint.journal import Change, stays_inside
from fsdpkit.runtime.checkpoint.pretrained import carry_over_model_card
from fsdpkit.runtime.distributed.ranks import on_every_rank, on_first_rank

RECORD = ".fsdpkit-files.json"
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(_\d+|-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# What Accelerate or Transformers' Trainer reads if it is there, and silently does without if it is not.
_OPTIONAL_STATE = re.compile(
    r"model(_\d+)?\.safetensors|adapter_(config\.json|model\.safetensors)|(optimizer|scheduler|scaler)\.pt"
    r"|(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|rng_state(_\d+)?\.pth"
)
_SMALL_BYTES = 2**20


def write_file(file: Path, write: Callable[[Path], object]) -> None:
    """Replace `file` by what `write` puts at the path that it is given, or leave it as it was. No collective."""
    with drafting(file, is_file=True) as draft:
        write(draft.path)
        draft.publish_file()


def write_weights(folder: Path, write: Callable[[Path], object]) -> None:
    """The same for a model's files, as `save_pretrained` writes them into a folder."""
    with drafting(folder) as draft:
        carry_over_model_card(folder, draft.path)
        write(draft.path)
        draft.publish_folder(arrange_weights)


def write_state(folder: Path, write: Callable[[Path], object]) -> None:
    """A collective. Every rank calls `write` with a draft of `folder`, which is published once all have returned."""
    save = on_first_rank(lambda: secrets.token_hex(8))
    with drafting_on_each_file_system(folder) as (place, draft):
        write(place)
        on_every_rank(lambda: None)  # the other ranks' files must be whole too
        on_every_rank(lambda: draft.publish_folder(partial(_arrange_state, save)) if draft else None)
    on_every_rank(lambda: None)  # so that no rank goes on while the lock is still there


def refuse_partial_state(folder: Path) -> None:
    """A collective. The libraries resume without a word when an optimizer's or a generator's file is missing."""

    def save_here() -> str | None:
        record = _read_record(folder)
        if missing := [name for name in record.get("files", ()) if not (folder / name).exists()]:
            raise FsdpkitError(
                f"{folder} is damaged: {missing[0]} is missing. Copy it again, or resume from an earlier checkpoint. "
                f"To load what is there all the same, delete {RECORD}."
            )
        return record.get("save")

    if len(set(on_every_rank(save_here)) - {None}) > 1:
        raise FsdpkitError(
            f"The machines hold different saves in {folder}, since a job was killed while it saved. "
            "Copy one machine's folder to the others, or resume from an earlier checkpoint."
        )


def arrange_weights(draft: Path, folder: Path) -> Change:
    """New weights replace the earlier ones, also where those were in another number of files."""
    new = _files_in(draft)
    return _change(draft, folder, new, stale=_earlier_weights(folder, new))


def _arrange_state(save: str, draft: Path, folder: Path) -> Change:
    new = _files_in(draft)
    state = [name for name in new if _is_state(name)]
    (draft / RECORD).write_text(json.dumps({"save": save, "files": state}, indent=1) + "\n")
    stale = set(filter(_is_state, _read_record(folder).get("files", ())))
    if any(name.endswith(".index.json") for name in new):
        stale |= _earlier_weights(folder, new)
    strays = {file.name for file in folder.glob("*") if _OPTIONAL_STATE.fullmatch(file.name)} - stale - set(new)
    return _change(draft, folder, [*new, RECORD], stale, strays)


def _is_state(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name) or _OPTIONAL_STATE.fullmatch(name))


def _change(draft: Path, folder: Path, new: list[str], stale: set[str], strays: Iterable[str] = ()) -> Change:
    stale = {name for name in stale - set(new) if os.path.lexists(folder / name)}
    new = sorted((name for name in new if not _is_unchanged(draft / name, folder / name)), key=_indispensability)
    if len(new) == 1 and not stale and not strays:
        return Change(move=tuple(new))  # one rename, with no moment in between
    replaced = stale | {name for name in new if os.path.lexists(folder / name)}
    return Change(tuple(sorted(replaced, key=_indispensability, reverse=True)), tuple(strays), tuple(new))


def _indispensability(name: str) -> tuple[bool, bool, bool, str]:
    """No loader does without the weights, nor reads shards without their index."""
    return bool(_WEIGHTS.fullmatch(name)), name.startswith("adapter"), name.endswith(".json"), name


def _is_unchanged(new: Path, old: Path) -> bool:
    """Such as a config. Weights never count as that, since the last move has to be theirs."""
    if _WEIGHTS.fullmatch(new.name) or not old.is_file() or old.stat().st_size > _SMALL_BYTES:
        return False
    return new.stat().st_size == old.stat().st_size and new.read_bytes() == old.read_bytes()


def _earlier_weights(folder: Path, new: list[str]) -> set[str]:
    """The file, or the index and the shards that it lists, that loaders would else take in place of the new ones."""
    earlier = set()
    for single in ("model.safetensors", "pytorch_model.bin"):
        if single in new or f"{single}.index.json" in new:
            earlier |= {single, f"{single}.index.json"}
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                shards = json.loads((folder / f"{single}.index.json").read_bytes())["weight_map"].values()
                earlier |= set(filter(_WEIGHTS.fullmatch, shards))
    return earlier


def _files_in(draft: Path) -> list[str]:
    return [file.relative_to(draft).as_posix() for file in sorted(draft.rglob("*")) if not file.is_dir()]


def _read_record(folder: Path) -> dict[str, Any]:
    """Empty for a folder that the library wrote by itself."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / RECORD).read_bytes())
        return {"save": str(record["save"]), "files": list(filter(stays_inside, record["files"]))}
    return {}
