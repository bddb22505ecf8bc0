"""Write weights that the plain model loads, from a live model or from a checkpoint."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fsdpkit.errors import FsdpkitError, nearest
from fsdpkit.runtime.checkpoint.folder import open_checkpoint, write_durably
from fsdpkit.runtime.checkpoint.models import hugging_face_config, plain_state, unwrap
from fsdpkit.runtime.checkpoint.safetensors_input import WEIGHTS_FILE
from fsdpkit.runtime.checkpoint.tensors import list_tensors, read_tensors, under
from fsdpkit.runtime.checkpoint.training_state import MODULE
from fsdpkit.runtime.distributed.barrier import meet_other_ranks
from fsdpkit.runtime.distributed.ranks import is_first_rank, on_first_rank
from fsdpkit.runtime.fsdp.state_dicts import gather_state


def export(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a `.safetensors` file for `load_state_dict`, or else a folder that `from_pretrained` also takes.

    Call it on every rank. Tied weights go under each of their names.
    """
    model = unwrap(model)
    meet_other_ranks()
    state = gather_state(plain_state(model), keep=is_first_rank())
    on_first_rank(lambda: _write(state, hugging_face_config(model), Path(path)))


def export_checkpoint(folder: Path, path: Path, part: str = "model") -> Path:
    """The same for a module in a checkpoint, in one process and without the model's code."""
    manifest = open_checkpoint(folder)
    modules = [label for label, kind in manifest.parts.items() if kind == MODULE]
    if part not in modules:
        raise FsdpkitError(f"{folder} holds no module {part!r}. {nearest(part, modules)}")
    state = {
        f"{part}/{name}": None if saved is None else torch.empty_like(saved, device="cpu")
        for name, saved in under(f"{part}/", list_tensors(folder / manifest.save)).items()
    }
    read_tensors(folder / manifest.save, state)
    return _write(under(f"{part}/", state), manifest.configs.get(part), path)


def _write(state: dict[str, Any], config: dict[str, Any] | None, path: Path) -> Path:
    seen: set[int] = set()
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise FsdpkitError(
                f"`{name}` is no tensor, and safetensors holds nothing else. "
                "Write fsdpkit.full_state_dict(model) with torch.save instead."
            )
        state[name] = tensor.clone().contiguous() if id(tensor) in seen else tensor.contiguous()
        seen.add(id(tensor))
    path = path.expanduser()
    file = path if path.suffix == ".safetensors" else path / WEIGHTS_FILE
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_durably(file, lambda partial: safetensors.torch.save_file(state, partial, metadata={"format": "pt"}))
        if config is not None and file != path:
            write_durably(path / "config.json", lambda partial: partial.write_text(json.dumps(config, indent=2)))
    except (OSError, safetensors.SafetensorError) as error:
        raise FsdpkitError(f"Could not write {file}: {error}. Give a writable path with room for it.") from error
    return file
