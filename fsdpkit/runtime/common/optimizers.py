"""Around every optimizer's step: complete the gradients before it, and tell the model of the update after it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim import LBFGS, Optimizer

from fsdpkit.runtime import patches, torch_private
from fsdpkit.runtime.common.entry_points import new_weights, refuse_new_weight
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.agreement import mean_over_ranks
from fsdpkit.runtime.distributed.ranks import rank_and_count
from fsdpkit.runtime.parallel_model import ParallelModel, live_models

# Optimizer state that has the shape of a scalar weight, but is no moment of it.
COUNTERS = ("step", "mu_product", "eta", "mu")


@dataclass(frozen=True)
class _Adoption:
    weights: list[torch.Tensor]  # all that the optimizer held at the time
    by_model: list[tuple["ref[ParallelModel]", list[torch.Tensor]]]


_adoptions: WeakKeyDictionary[Optimizer, _Adoption] = WeakKeyDictionary()


def watch_optimizers() -> None:
    """Call whenever a recipe has taken over more weights."""
    _adoptions.clear()
    patches.around_optimizer_steps(_before_step, _after_step)


def adopt(optimizer: Optimizer) -> None:
    """Lay out an optimizer's state as its weights are, and have it load plain state. Its first step does this too."""
    weights, by_model = _weights_of(optimizer), []
    for model in list(live_models):
        if own := [weight for weight in weights if model.manages(weight)]:
            model.adopt(optimizer)
            by_model.append((ref(model), own))
        if len(own) < len(weights):
            _refuse_unaveraged(model, weights)
    _adoptions[optimizer] = _Adoption(weights, by_model)


def _weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _refuse_unaveraged(model: ParallelModel, weights: list[torch.Tensor]) -> None:
    for entry_points, name in new_weights(model):
        new = entry_points.module.get_parameter(name)
        if new.grad is not None and any(new is weight for weight in weights):
            refuse_new_weight(entry_points, name)


def _trained_by(optimizer: Optimizer) -> list[tuple[ParallelModel, list[torch.Tensor]]]:
    adoption = _adoptions.get(optimizer)
    if adoption is None or list(map(id, adoption.weights)) != list(map(id, _weights_of(optimizer))):
        adopt(optimizer)
    return [(model, own) for reference, own in _adoptions[optimizer].by_model if (model := reference()) is not None]


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    if not live_models or not _trained_by(optimizer):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _begin_update(optimizer)
        return None
    # The last backward is still to come.
    STEP.optimizer = STEP.optimizer or optimizer
    closure = _as_one_process(optimizer, closure)
    return (args, kwargs | {"closure": closure}) if "closure" in kwargs else ((args[0], closure, *args[2:]), kwargs)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    if live_models:
        _end_update(optimizer)


def _begin_update(optimizer: Optimizer) -> None:
    trained = _trained_by(optimizer)
    for model, _ in trained:
        model.reduction.finish()
    for model, weights in trained:
        model.before_update(optimizer, weights)
    STEP.optimizer, STEP.is_compiled = STEP.optimizer or optimizer, torch_private.compiles_its_step(optimizer)


def _end_update(optimizer: Optimizer) -> None:
    STEP.is_compiled = False
    if STEP.optimizer is optimizer:
        STEP.optimizer = None
    for model, weights in _trained_by(optimizer):
        model.after_update(weights)


def _as_one_process(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    """An optimizer that decides by the loss, such as in a line search, must see the same loss on every rank."""
    uses_loss = isinstance(optimizer, LBFGS) or not type(optimizer).__module__.startswith("torch.")

    def run(*args: Any, **kwargs: Any) -> Any:
        outermost = STEP.optimizer
        _end_update(optimizer)
        STEP.optimizer = None
        loss = closure(*args, **kwargs)
        STEP.optimizer = outermost
        _begin_update(optimizer)
        if not uses_loss or not isinstance(loss, torch.Tensor | float) or rank_and_count()[1] == 1:
            return loss
        device = _trained_by(optimizer)[0][0].device
        if isinstance(loss, float):
            return mean_over_ranks(torch.tensor(loss, dtype=torch.float64), device).item()
        # The optimizer may run backward on it itself.
        return loss - loss.detach() + mean_over_ranks(loss, device).to(loss.device)

    return run
