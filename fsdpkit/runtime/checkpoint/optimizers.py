"""An optimizer's state by the names of its weights, so that it fits the same model under any layout."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.checkpoint.models import plain_name
from fsdpkit.runtime.checkpoint.tensors import list_tensors, read_tensors, under
from fsdpkit.runtime.common.optimizers import COUNTERS, adopt
from fsdpkit.runtime.fsdp.shards import local, unpacked
from fsdpkit.runtime.fsdp.state_dicts import gather_shards

Groups = list[dict[str, Any]]


def name_weights(optimizer: Optimizer, models: dict[str, nn.Module]) -> dict[str, nn.Parameter]:
    """The optimizer's weights in its own order, each under the key that the checkpoint has it by."""
    adopt(optimizer)
    names = {
        id(parameter): f"{label}/{plain_name(name)}"
        for label, model in reversed(models.items())
        for name, parameter in model.named_parameters()
    }
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not all(id(parameter) in names for parameter in held):
        raise FsdpkitError(
            f"The optimizer holds weights that are not in {type(models['model']).__name__}. "
            "Pass the modules that hold them too, by keyword: critic=critic."
        )
    if any(parameter.is_meta for parameter in held):
        raise FsdpkitError("The optimizer's weights are on the meta device. Apply a recipe before you load its state.")
    return {names[id(parameter)]: parameter for parameter in held}


def flatten_optimizer(label: str, optimizer: Optimizer, weights: dict[str, nn.Parameter]) -> dict[str, Any]:
    names, saved = list(weights), optimizer.state_dict()
    groups = [group | {"params": [names[index] for index in group["params"]]} for group in saved["param_groups"]]
    flat: dict[str, Any] = {f"{label}/param_groups": groups}
    for index, moments in saved["state"].items():
        if not isinstance(index, int):  # some optimizers keep state of their own beside that of the weights
            flat.setdefault(f"{label}/other_state", {})[index] = moments
            continue
        for moment, value in moments.items():
            key = f"{names[index]}/{moment}"
            if isinstance(value, torch.Tensor) and (inner := torch_private.inner_tensors(_own_part(value))):
                # Quantising the plain values again, as another layout has to, would not give quite the same codes.
                flat[_packed_key(label, key, value)] = {name: part.cpu() for name, part in inner.items()}
                value = _unpacked(value)
            # What is no tensor is pickled, by one rank, so it can hold nothing that is sharded.
            flat[f"{label}/state/{key}"] = value if isinstance(value, torch.Tensor) else gather_shards(value, keep=True)
    return flat


def read_groups(data: Path, label: str, optimizer: Optimizer, weights: dict[str, nn.Parameter]) -> Groups:
    """The saved parameter groups, if they are the optimizer's."""
    state: dict[str, Any] = {f"{label}/param_groups": None}
    read_tensors(data, state)
    (groups,), names = state.values(), iter(weights)
    if [group["params"] for group in groups] != [[next(names) for _ in g["params"]] for g in optimizer.param_groups]:
        raise FsdpkitError(
            f"The {label} in {data.parent} had other parameter groups. Build it as it was, or load without it."
        )
    return groups


def read_optimizer(
    data: Path, label: str, optimizer: Optimizer, weights: dict[str, nn.Parameter], groups: Groups
) -> None:
    prefix = f"{label}/state/"
    optimizer.state.clear()  # or a GPU would hold the moments twice
    listed = list_tensors(data)
    state = {prefix + key: _room_for(key, saved, weights) for key, saved in under(prefix, listed).items()}
    other: dict[str, Any] = {key: None for key in [f"{label}/other_state"] if key in listed}
    read_tensors(data, state)
    read_tensors(data, other)
    by_name: dict[str, dict[str, Any]] = {}
    for key, value in under(prefix, state).items():
        name, _, moment = key.rpartition("/")
        by_name.setdefault(name, {})[moment] = value
    optimizer.load_state_dict({"state": by_name | next(iter(other.values()), {}), "param_groups": groups})
    for name, weight in weights.items():
        for moment, value in by_name.get(name, {}).items():
            is_moment = isinstance(value, torch.Tensor) and moment not in COUNTERS
            if is_moment and (packed := torch_private.new_packed_state(optimizer, weight, moment)) is not None:
                key = _packed_key(label, f"{name}/{moment}", packed)
                _pack(packed, value, data, key if key in listed else None)
                optimizer.state[weight][moment] = packed


def _own_part(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor) if isinstance(tensor, DTensor) else tensor


def _unpacked(tensor: torch.Tensor) -> torch.Tensor:
    values = unpacked(_own_part(tensor))
    return torch_private.dtensor_over(values, torch_private.spec_of(tensor)) if isinstance(tensor, DTensor) else values


def _packed_key(label: str, key: str, tensor: torch.Tensor) -> str:
    """Only a rank with the same rows can use quantised state as it is."""
    if not isinstance(tensor, DTensor) or tensor.placements[-1].is_replicate():
        return f"{label}/packed/{key}"
    mesh = tensor.device_mesh
    return f"{label}/packed/{key}/{mesh.get_local_rank(mesh.ndim - 1)} of {mesh.size(-1)}"


@torch.no_grad()
def _pack(packed: torch.Tensor, values: torch.Tensor, data: Path, key: str | None) -> None:
    inner = torch_private.inner_tensors(own := _own_part(packed))
    if key is None or not inner:
        own.copy_(_own_part(values).to(own.device))
        return
    saved: dict[str, Any] = {key: None}
    read_tensors(data, saved)
    for name, part in inner.items():
        part.copy_(saved[key][name])


def _room_for(key: str, saved: torch.Tensor | None, weights: dict[str, nn.Parameter]) -> torch.Tensor | None:
    """A fresh optimizer has no state to load into. It moves plain tensors to their weights' devices itself."""
    name, _, moment = key.rpartition("/")
    if saved is None:
        return None
    if isinstance(weights[name], DTensor) and saved.shape == weights[name].shape and moment not in COUNTERS:
        return torch.empty_like(weights[name], dtype=saved.dtype)
    return torch.empty_like(saved, device="cpu")
