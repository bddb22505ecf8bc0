"""An optimizer's state by the names of its weights, so that it fits the same model under any layout."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.models import plain_name
from fsdpkit.runtime.checkpoint.state_dicts import COUNTERS
from fsdpkit.runtime.checkpoint.tensors import list_tensors, read_tensors, under
from fsdpkit.runtime.fsdp.optimizers import adopt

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
    return {f"{label}/param_groups": groups} | {
        f"{label}/state/{names[index]}/{key}": value
        for index, moments in saved["state"].items()
        for key, value in moments.items()
    }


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
    state = {prefix + key: _room_for(key, saved, weights) for key, saved in under(prefix, list_tensors(data)).items()}
    read_tensors(data, state)
    by_name: dict[str, dict[str, Any]] = {}
    for key, value in under(prefix, state).items():
        name, _, moment = key.rpartition("/")
        by_name.setdefault(name, {})[moment] = value
    optimizer.load_state_dict({"state": by_name, "param_groups": groups})


def _room_for(key: str, saved: torch.Tensor | None, weights: dict[str, nn.Parameter]) -> torch.Tensor | None:
    """A fresh optimizer has no state to load into. It moves plain tensors to their weights' devices itself."""
    name, _, moment = key.rpartition("/")
    if saved is None:
        return None
    if isinstance(weights[name], DTensor) and saved.shape == weights[name].shape and moment not in COUNTERS:
        return torch.empty_like(weights[name], dtype=saved.dtype)
    return torch.empty_like(saved, device="cpu")
