"""State dicts in the plain model's form: gathered for saving, and sharded again on loading."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.fsdp.shards import gather_whole, local, shard_like
from fsdpkit.runtime.parallel_model import find_parallel


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the plain model's state dict, on the CPU. Call it on every rank."""
    return gather_state(settled_state_dict(model), keep=True)


def settled_state_dict(model: nn.Module) -> dict[str, Any]:
    """The sharded state dict, with the same norm statistics on every rank."""
    for parallel in find_parallel(model):
        parallel.reduction.agree_before_saving()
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
        is_packed = bool(torch_private.inner_tensors(shard))
        key = id(tensor) if is_packed else (shard.untyped_storage(), shard.storage_offset(), tensor.shape)
        if not tied:
            wait_for_all_ranks()
        if key not in tied:
            whole = gather_whole(tensor)
            tied[key] = whole.to("cpu", copy=True) if keep else torch.empty_like(whole, device="meta")
        return tied[key]

    return map_tensors(gather, state)


def accept_plain_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A load_state_dict hook: each rank takes its share of whole weights."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value: Any = state.get(prefix + name)
        if is_whole(value, parameter):
            state[prefix + name] = shard_like(value, parameter)


def is_whole(value: Any, parameter: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
    return is_plain and isinstance(parameter, DTensor) and value.shape == parameter.shape
