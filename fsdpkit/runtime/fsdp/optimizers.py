"""Keep every optimizer on the sharded weights, and the gathered copies in step with every update."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.checkpoint.state_dicts import (
    refuse_pickling_moments,
    shard_optimizer_state,
    shard_optimizer_state_dict,
)
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.parameter_table import StandIn
from fsdpkit.runtime.fsdp.shards import assign

_successors = WeakIdKeyDictionary()  # from a weight of the plain model to its sharded one
_models: weakref.WeakKeyDictionary[nn.Module, weakref.ref[ShardedModel]] = weakref.WeakKeyDictionary()
_adopted: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # and its number of weights
_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def retire(original: nn.Parameter, sharded: nn.Parameter, name: str) -> None:
    """Record that `sharded` took the place of `original`, which must not be computed with again."""
    _successors[original] = weakref.ref(sharded)

    def refuse(_gradient: torch.Tensor) -> None:
        raise FsdpkitError(
            f"`{name}` was used through a reference kept from before the recipe was applied, so it would never "
            "train. Read it from its module each time, or keep it in an nn.ParameterList."
        )

    if original.requires_grad:
        original.register_hook(refuse)


def watch_optimizers(model: nn.Module, sharded: ShardedModel) -> None:
    _models[model] = weakref.ref(sharded)
    _adopted.clear()
    install_hooks()


def adopt(optimizer: Optimizer) -> None:
    """Point an optimizer at the sharded weights, if it was built before them, and have it load plain state."""
    held = set()
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = old.master if isinstance(old, StandIn) else _successors.get(old, lambda: None)()
            if new is not None:
                group["params"][index] = new
                if old in optimizer.state:
                    optimizer.state[new] = shard_optimizer_state(optimizer.state.pop(old), new)
            held.add(id(group["params"][index]))
    if optimizer not in _hooked and _trained_by(optimizer):
        _hooked.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(shard_optimizer_state_dict)
        optimizer.register_state_dict_post_hook(refuse_pickling_moments)
    for model, sharded in _live_models():
        for name, parameter in model.named_parameters():
            if id(parameter) in held and not sharded.schedule.manages(parameter):
                raise FsdpkitError(
                    f"`{name}` was added after the recipe was applied, so the ranks would each train their own. "
                    "Finish building the model first."
                )


def _live_models() -> list[tuple[nn.Module, ShardedModel]]:
    return [(model, sharded) for model, ref in list(_models.items()) if (sharded := ref()) is not None]


@cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    torch_private.intercept_data_assignment(_assign_by_hand)


def _assign_by_hand(weight: DTensor, values: torch.Tensor) -> bool:
    """An update written as `weight.data = ...`: a clamp, or a moving average."""
    owners = [sharded for _, sharded in _live_models() if sharded.schedule.manages(weight)]
    for sharded in owners:
        sharded.schedule.expire(weight)  # type: ignore[arg-type]
        assign(weight, values)
    return bool(owners)


def _trained_by(optimizer: Optimizer) -> list[ShardedModel]:
    weights = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [sharded for _, sharded in _live_models() if any(map(sharded.schedule.manages, weights))]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    if _adopted.get(optimizer) != count:
        adopt(optimizer)
        _adopted[optimizer] = count
    # With a closure, the last backward is still to come.
    has_closure = any(map(callable, (*args, *kwargs.values())))
    for sharded in _trained_by(optimizer):
        sharded.schedule.expire()
        if not has_closure:
            sharded.reduction.finish()


def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    for sharded in _trained_by(optimizer):
        sharded.schedule.expire()
