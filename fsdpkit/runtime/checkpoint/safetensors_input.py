"""Read safetensors files into a model, each rank only its own rows."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.models import Filling, match
from fsdpkit.runtime.fsdp.shards import local, my_rows

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def holds_safetensors(path: Path) -> bool:
    return path.is_file() or (path / WEIGHTS_FILE).is_file() or (path / INDEX_FILE).is_file()


def filling_from_safetensors(path: Path, model: nn.Module, strict: bool) -> Filling:
    """`path` is a file, or a folder as `save_pretrained` writes it."""
    files: dict[str, Path] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    versions: dict[Path, int] = {}
    for file in weight_files(path):
        try:
            versions[file] = file.stat().st_mtime_ns
            with safe_open(file, "pt") as opened:
                keys = opened.keys()
                shapes |= {key: tuple(opened.get_slice(key).get_shape()) for key in keys}
        except (SafetensorError, OSError) as error:
            raise FsdpkitError(
                f"{file} is not a whole safetensors file ({error}). Copy it again, "
                "or load a file of another format with model.load_state_dict()."
            ) from error
        files |= dict.fromkeys(keys, file)
    keys = _as_the_model_names_them(list(shapes), model)
    names = match(model, {name: shapes[key] for name, key in keys.items()}, path, strict)
    return Filling(model, partial(_read, files, versions), {name: keys[saved] for name, saved in names.items()})


def weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / WEIGHTS_FILE).is_file():
        return [path / WEIGHTS_FILE]
    try:
        names = json.loads((path / INDEX_FILE).read_bytes())["weight_map"].values()
    except (ValueError, KeyError, TypeError) as error:
        raise FsdpkitError(f"{path / INDEX_FILE} has no readable weight_map ({error}). Copy it again.") from error
    return [path / name for name in sorted(set(names))]


def _as_the_model_names_them(keys: list[str], model: nn.Module) -> dict[str, str]:
    """Hugging Face's files may be of the base model alone, and hold tables that its class no longer keeps."""
    state, base = model.state_dict(), getattr(model, "base_model_prefix", "")
    obsolete = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    names = {}
    for key in keys:
        name = next((name for name in (key, f"{base}.{key}", key.removeprefix(f"{base}.")) if name in state), None)
        if name or not any(re.search(pattern, key) for pattern in obsolete):
            names[name or key] = key
    return names


@torch.no_grad()
def _read(files: dict[str, Path], versions: dict[Path, int], state: dict[str, Any]) -> None:
    for key, tensor in state.items():
        # Opened anew for each tensor, since what was read of a mapped file counts as this rank's memory.
        with safe_open(files[key], "pt") as opened:
            if files[key].stat().st_mtime_ns != versions[files[key]]:
                raise FsdpkitError(f"{files[key]} was replaced before all its weights were read. Load it again.")
            mapped = opened.get_tensor(key)
            if isinstance(tensor, DTensor):
                local(tensor).copy_(my_rows(mapped, tensor))
            else:
                tensor.copy_(mapped)
