"""Write weights that the plain model loads, from a live model or from a checkpoint, a few tensors at a time."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError, nearest
from fsdpkit.runtime.checkpoint.drafts import (
    Draft,
    drafting,
    local_path,
    open_on_first_rank,
    read_one_save,
    reporting_failure,
)
from fsdpkit.runtime.checkpoint.folder import open_checkpoint
from fsdpkit.runtime.checkpoint.models import plain_state, unwrap
from fsdpkit.runtime.checkpoint.plain_files import arrange_weights, write_file
from fsdpkit.runtime.checkpoint.pretrained import (
    ADAPTER_CONFIG,
    ADAPTER_NAMES,
    ADAPTER_WEIGHTS,
    CONFIG,
    SIDE_FILES,
    config_text,
    files_to_keep,
    hugging_face_config,
    needs_own_saving,
    run_save_pretrained,
    write_side_files,
)
from fsdpkit.runtime.checkpoint.safetensors_input import INDEX_FILE, WEIGHTS_FILE, holds_safetensors
from fsdpkit.runtime.checkpoint.safetensors_output import (
    Layout,
    append_tensors,
    in_file_order,
    in_runs,
    index_of,
    into_shards,
    parse_size,
    write_header,
)
from fsdpkit.runtime.checkpoint.tensors import list_tensors, read_tensors, under
from fsdpkit.runtime.checkpoint.training_state import MODULE
from fsdpkit.runtime.common.host_memory import return_freed_memory
from fsdpkit.runtime.distributed.barrier import meet_other_ranks
from fsdpkit.runtime.distributed.ranks import is_first_rank, on_every_rank, on_first_rank
from fsdpkit.runtime.fsdp.state_dicts import gather_state

# Gives the whole tensors of these names to the rank that writes.
Fetch = Callable[[list[str]], dict[str, torch.Tensor]]

MAX_SHARD_SIZE = "5GB"
_BYTES_AT_ONCE = 2**26


def export(model: nn.Module, path: str | os.PathLike[str], *, max_shard_size: int | str = MAX_SHARD_SIZE) -> None:
    """Write the plain model's weights. Call it on every rank. RAM has to hold only the largest tensor.

    A `path` that ends in `.safetensors` is one file, with tied weights under each of their names. Any other is a
    folder, which also gets what the model's `save_pretrained` would write: its configs, its own code, its adapters.
    There, weights of more than `max_shard_size`, in bytes or as in "5GB", go into several files with an index.
    """
    model, target, most_bytes = unwrap(model), local_path(path), parse_size(max_shard_size)
    meet_other_ranks()
    state = plain_state(model)
    layout = _layout_of(state)

    def fetch(names: list[str]) -> dict[str, torch.Tensor]:
        return gather_state({name: state[name] for name in names}, keep=is_first_rank())

    with reporting_failure(target, "write"), ExitStack() as stack:
        place, draft = open_on_first_rank(target, _is_file(target))
        if draft:
            stack.callback(draft.close)
        _write_weights(place, layout, fetch, None if _is_file(target) else most_bytes, on_first_rank)
        if not _is_file(target):
            files = {CONFIG: config_text(config)} if (config := hugging_face_config(model)) else {}
            if needs_own_saving(model):
                on_first_rank(lambda: write_side_files(place, files))
                on_every_rank(lambda: run_save_pretrained(model, state, place if draft else None, target))
            else:
                on_first_rank(lambda: write_side_files(place, files | files_to_keep(model, state)))
        on_every_rank(lambda: _publish(draft) if draft else None)


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    path: str | os.PathLike[str],
    part: str = "model",
    max_shard_size: int | str = MAX_SHARD_SIZE,
) -> Path:
    """The same for a module in a checkpoint, without the model's code. Returns the weights' file, or their index."""
    folder, target = local_path(checkpoint), local_path(path)
    read_one_save(folder, partial(_convert, folder, target, part, parse_size(max_shard_size)))
    return target if _is_file(target) else target / (WEIGHTS_FILE if (target / WEIGHTS_FILE).exists() else INDEX_FILE)


def _convert(folder: Path, target: Path, part: str, most_bytes: int) -> None:
    manifest = open_checkpoint(folder)
    modules = [label for label, kind in manifest.parts.items() if kind == MODULE]
    if part not in modules:
        raise FsdpkitError(f"{folder} holds no module {part!r}. {nearest(part, modules)}")
    data = folder / manifest.save
    layout = _layout_of(under(f"{part}/", list_tensors(data)))

    def fetch(names: list[str]) -> dict[str, torch.Tensor]:
        state = {f"{part}/{name}": torch.empty_like(layout[name], device="cpu") for name in names}
        read_tensors(data, state)
        return under(f"{part}/", state)

    if _is_file(target):
        with reporting_failure(target, "write"):
            return write_file(target, lambda draft: _write_weights(draft, layout, fetch, None))
    files = {CONFIG: config_text(manifest.configs[part])} if part in manifest.configs else {}
    prefix = f"{SIDE_FILES}/{part}/"
    files |= {name: (data / prefix / name).read_bytes() for name in under(prefix, manifest.files)}
    adapters = {Path(name).parent: json.loads(files.pop(name)) for name in list(files) if name.endswith(ADAPTER_NAMES)}
    if None in adapters.values():
        raise FsdpkitError(
            f"{folder} holds a kind of adapter whose files only the model can make. Load it into the model and call "
            "fsdpkit.export(model, folder), or export the weights alone, to a .safetensors file."
        )
    with reporting_failure(target, "write"), drafting(target) as draft:
        _write_weights(draft.path, layout, fetch, most_bytes)
        write_side_files(draft.path, files)
        for home, names in adapters.items():
            own = {key: layout[name] for key, name in names.items()}
            _write_weights(draft.path / home / ADAPTER_WEIGHTS, own, partial(_fetch_renamed, fetch, names), None)
        return _publish(draft)


def _fetch_renamed(fetch: Fetch, names: dict[str, str], keys: list[str]) -> dict[str, torch.Tensor]:
    tensors = fetch([names[key] for key in keys])
    return {key: tensors[names[key]] for key in keys}


def _is_file(target: Path) -> bool:
    return target.suffix == ".safetensors"


def _layout_of(state: dict[str, Any]) -> Layout:
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise FsdpkitError(
                f"`{name}` is no dense tensor, and safetensors holds nothing else. "
                "Write fsdpkit.full_state_dict(model) with torch.save instead."
            )
    return {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in state.items()}


def _publish(draft: Draft) -> None:
    if _is_file(draft.path):
        draft.publish_file()
    else:
        _refuse_mixing_adapter_and_model(draft.path, draft.target)
        draft.publish_folder(arrange_weights)
    draft.close()


def _refuse_mixing_adapter_and_model(new: Path, old: Path) -> None:
    """`from_pretrained` applies an adapter that it finds in a folder to whatever model is there."""

    def is_model(folder: Path) -> bool:
        return (folder / CONFIG).exists() and holds_safetensors(folder) and not (folder / ADAPTER_CONFIG).exists()

    if is_model(new) and (old / ADAPTER_CONFIG).exists():
        raise FsdpkitError("It holds an adapter, which would be applied to these weights. Export to another folder.")
    if is_model(old) and (new / ADAPTER_CONFIG).exists():
        raise FsdpkitError("It holds a model without adapters, which would be overwritten. Export to another folder.")


def _write_weights(
    place: Path,
    layout: Layout,
    fetch: Fetch,
    most_bytes: int | None,
    on_writer: Callable[[Callable[[], None]], None] = lambda write: write(),
) -> None:
    """Into the file `place`, or with `most_bytes` into shards in that folder. `on_writer` runs each write."""
    if most_bytes is not None:
        shards = into_shards(layout, most_bytes)
        for name, shard in shards.items():
            _write_weights(place / name, shard, fetch, None, on_writer)
        on_writer(partial(write_side_files, place, index_of(shards)))
        return
    layout = in_file_order(layout)
    on_writer(partial(write_header, place, layout))
    for run in in_runs(layout, _BYTES_AT_ONCE):
        on_writer(partial(append_tensors, place, fetch(list(run))))
        return_freed_memory(sum(tensor.nbytes for tensor in run.values()))
