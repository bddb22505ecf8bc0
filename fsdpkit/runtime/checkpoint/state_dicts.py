"""State dicts in the plain model's form: gathered for saving, and sharded again on loading."""

import itertools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.fsdp.model import find_sharded
from fsdpkit.runtime.fsdp.shards import gather_whole, local, shard_like
from fsdpkit.runtime.placement.model import find_split

# Optimizer state that has the shape of a scalar weight, but is no moment of it.
COUNTERS = ("step", "mu_product", "eta", "mu")


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the plain model's state dict, on the CPU. Call it on every rank."""
    return gather_state(settled_state_dict(model), keep=True)


def settled_state_dict(model: nn.Module) -> dict[str, Any]:
    """The sharded state dict, with the same norm statistics on every rank."""
    for sharded in find_sharded(model):
        wait_for_all_ranks()
        sharded.reduction.agree_on_statistics()
    for split in find_split(model):
        split.reduction.agree_on_statistics()
    return model.state_dict()


def gather_state(state: Any, keep: bool) -> Any:
    """`state` with its DTensors gathered one at a time, and every tensor on the CPU. A collective.

    Without `keep`, this rank only helps, and gets meta tensors in their place.
    """

    def copy_plain(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", copy=True) if keep and not isinstance(tensor, DTensor) else tensor

    return gather_shards(map_tensors(copy_plain, state), keep)


def gather_shards(state: Any, keep: bool) -> Any:
    """The same, leaving plain tensors as they are."""
    tied: dict[Any, torch.Tensor] = {}

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        shard = local(tensor)
        key = (shard.untyped_storage(), shard.storage_offset(), tensor.shape)
        if not tied:
            wait_for_all_ranks()
        if key not in tied:
            whole = gather_whole(tensor)
            tied[key] = whole.to("cpu", copy=True) if keep else torch.empty_like(whole, device="meta")
        return tied[key]

    return map_tensors(gather, state)


def refuse_pickling_shards(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    """A state_dict hook. `torch.save(model.state_dict())` would quietly write one rank's share."""
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, DTensor) and not isinstance(value, nn.Parameter):
            vars(value)["__reduce_ex__"] = _refuse if dist.get_world_size() > 1 else local(value).__reduce_ex__


def refuse_pickling_moments(_optimizer: Optimizer, state: dict[str, Any]) -> None:
    """The same for an optimizer's state_dict."""
    for value in find_tensors(state["state"]):
        if isinstance(value, DTensor) and value.device_mesh.size() > 1:
            vars(value)["__reduce_ex__"] = _refuse


def _refuse(_protocol: int) -> NoReturn:
    raise FsdpkitError(
        "This state dict holds only this rank's share. On every rank, call "
        "fsdpkit.save(path, model, optimizer), fsdpkit.export(model, path) or fsdpkit.full_state_dict(model)."
    )


def accept_plain_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A load_state_dict hook: each rank takes its share of whole weights."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value: Any = state.get(prefix + name)
        if _is_whole(value, parameter):
            state[prefix + name] = shard_like(value, parameter)


def shard_optimizer_state_dict(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's load_state_dict hook: each rank takes its share of whole moments."""
    indices = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
    parameters = itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)
    by_index = dict(zip(indices, parameters, strict=False))  # torch reports a mismatch
    state = {index: shard_optimizer_state(entry, by_index.get(index)) for index, entry in saved["state"].items()}
    return saved | {"state": state}


def shard_optimizer_state(state: dict[str, Any], parameter: Any) -> dict[str, Any]:
    return {
        key: shard_like(value, parameter) if key not in COUNTERS and _is_whole(value, parameter) else value
        for key, value in state.items()
    }


def _is_whole(value: Any, parameter: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
    return is_plain and isinstance(parameter, DTensor) and value.shape == parameter.shape
