"""Lay out an optimizer's state as its weights are, if it was made before the recipe or comes from a plain file."""

import itertools
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import LBFGS, Optimizer

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.optimizers import COUNTERS
from fsdpkit.runtime.fsdp.shards import local, my_rows, shard_like
from fsdpkit.runtime.fsdp.state_dicts import is_whole
from fsdpkit.runtime.fsdp.tensors.shard import Sharded

_hooked: WeakSet[Optimizer] = WeakSet()


def shard_state_of(optimizer: Optimizer) -> None:
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        raise FsdpkitError(
            "ZeroRedundancyOptimizer gives each rank some of the weights, but each has some rows of all of them. "
            "Use the optimizer inside it by itself: the recipe shards its state already."
        )
    if isinstance(optimizer, LBFGS):  # its state is one vector over all weights, whole on every rank
        return
    for weight, state in optimizer.state.items():
        if isinstance(weight, Sharded) and isinstance(state, dict):
            state.update(_sharded(optimizer, state, weight))
    if optimizer not in _hooked:
        _hooked.add(optimizer)
        with suppress(AttributeError):  # a wrapper that skips Optimizer.__init__ has the one inside it load
            optimizer.register_load_state_dict_pre_hook(_shard_loaded)


def _shard_loaded(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Before torch moves whole moments to the GPU, where they would not fit."""
    indices = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
    weights = itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)
    by_index = dict(zip(indices, weights, strict=False))  # torch reports a mismatch
    state = {
        index: entry | _sharded(optimizer, entry, by_index[index]) if index in by_index else entry
        for index, entry in saved["state"].items()
    }
    return saved | {"state": state}


@torch.no_grad()
def _sharded(optimizer: Optimizer, state: dict[str, Any], weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """State of any other shape, such as Adafactor's row and column means, stays whole."""
    moments = {}
    for key, value in state.items():
        if key not in COUNTERS and is_whole(value, weight):
            if (packed := torch_private.new_packed_state(optimizer, weight, key)) is None:
                moments[key] = shard_like(value, weight)
            else:
                local(packed).copy_(my_rows(value, weight).to(weight.device))
                moments[key] = packed
    return moments
