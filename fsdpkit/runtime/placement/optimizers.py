"""Before each step, finish averaging, and keep an optimizer's state on the GPU of its weight."""

from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdpkit.runtime.checkpoint.state_dicts import COUNTERS
from fsdpkit.runtime.placement.model import live_splits


@cache
def watch_split_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not live_splits:
        return
    groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    # With a closure, the last backward is still to come.
    has_closure = any(map(callable, (*args, *kwargs.values())))
    for split in list(live_splits):
        weights = [weight for weight in split.weights() if weight in groups]
        if weights and not has_closure:
            split.reduction.finish()
        for weight in weights:
            _follow(optimizer, weight, groups[weight])


def _follow(optimizer: Optimizer, weight: torch.Tensor, group: dict[str, Any]) -> None:
    """State is left behind if it was made or loaded while the model was elsewhere, or moved by the script."""
    state, device = optimizer.state.get(weight, {}), weight.device
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.device != device:
            counts_on_cpu = key in COUNTERS and not (group.get("fused") or group.get("capturable"))
            may_offload = not type(optimizer).__module__.startswith("torch.")
            if value.is_cuda or not (counts_on_cpu or may_offload):
                state[key] = value.to(device)
