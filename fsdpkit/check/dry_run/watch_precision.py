"""Silent faults of loss scaling, clipping and optimizers in 16 bits."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fsdpkit.check.dry_run import creation_sites
from fsdpkit.check.dry_run.loops import progress
from fsdpkit.check.dry_run.watch_wrappers import has_fsdp1_shards
from fsdpkit.check.dry_run.watching import guarded, held_by, here, report, uses_a_recipe
from fsdpkit.check.library.optimizers import ADAPTIVE
from fsdpkit.check.rules.amp import UNSCALES_BY_HAND
from fsdpkit.check.rules.dtype import ROUNDS_TO_ZERO_IN_FLOAT16
from fsdpkit.check.rules.optimizer import SMALLEST_BFLOAT16_STEP
from fsdpkit.simulator.cuda.memory.storages import real_values
from fsdpkit.simulator.outcome import Site
from fsdpkit.simulator.process.patching import around

_WEIGHTS_LOOKED_AT = 32
# Scalers whose scale is in the gradients, with whether the script has asked for it since, to undo it by hand.
_scaled: WeakKeyDictionary[GradScaler, bool] = WeakKeyDictionary()


@dataclass
class _Float16:
    is_in_graph: bool = False  # of the next backward pass
    unscaled_at: tuple[Site, ...] = ()
    has_scaler: bool = False


_float16 = _Float16()


def _still_scaled() -> bool:
    return any(
        not known and all(state["stage"] is OptState.READY for state in scaler._per_optimizer_states.values())
        for scaler, known in _scaled.items()
    )


def _clip(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if _still_scaled() and any(parameter.grad is not None for parameter in parameters):
        report("clip-before-unscale", "These gradients are clipped while they are still multiplied by the loss scale.")
    if original.__name__ == "clip_grad_norm_" and has_fsdp1_shards(parameters):
        report("fsdp-local-clipping", "This takes the norm of one rank's shards, so each rank clips by another factor.")
    return original(parameters, *args, **kwargs)


@guarded()
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # A fused optimizer is handed the scale, and a closure has yet to run.
    if _still_scaled() and not hasattr(optimizer, "found_inf") and len(args) == 1 and not kwargs:
        report("scaler-out-of-order", "The optimizer steps with gradients that are still multiplied by the loss scale.")


@guarded()
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _float16.unscaled_at and not (_float16.has_scaler or progress.is_driven or uses_a_recipe()):
        message = "The forward pass ran under float16 autocast, but this loss is not scaled."
        report("scaler-missing", message, _float16.unscaled_at, unless=UNSCALES_BY_HAND)
    for group in optimizer.param_groups if not progress.is_driven else ():
        _check_settings(optimizer, group)


def _check_settings(optimizer: Optimizer, group: dict[str, Any]) -> None:
    trained = [parameter for parameter in group["params"] if parameter.grad is not None]
    is_adaptive = type(optimizer).__name__ in ADAPTIVE and type(optimizer).__module__.startswith("torch.")
    for parameter in [each for each in trained if each.dtype == torch.float16][:_WEIGHTS_LOOKED_AT]:
        if (values := real_values(parameter)) is None or values.isfinite().all():
            continue
        if is_adaptive and group["eps"] < ROUNDS_TO_ZERO_IN_FLOAT16:
            message = f"eps={group['eps']:g} is zero in float16, and a step has left infinities or NaNs in the weights."
            report("adam-epsilon-in-half", message, creation_sites.sites_of(optimizer))
        else:
            report("weights-not-finite", "After this step, float16 weights hold infinities or NaNs.")
    rate = float(group.get("max_lr", group.get("initial_lr", group.get("lr") or 0)))  # not that of a warm-up
    is_set_by_hand = group.get("lr") != optimizer.defaults.get("lr") and "initial_lr" not in group
    is_small = is_adaptive and 0 < rate < SMALLEST_BFLOAT16_STEP and not is_set_by_hand
    if is_small and any(parameter.dtype == torch.bfloat16 for parameter in trained):
        message = f"Steps of about lr={rate:g} are rounded away in these bfloat16 weights."
        report("step-too-small-for-bfloat16", message, creation_sites.sites_of(optimizer))


def _note_autocast(module: nn.Module, _: Any) -> None:
    if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16:
        weight = next(module.parameters(recurse=False), None)
        trains = weight is not None and weight.requires_grad and weight.is_cuda and weight.dtype == torch.float32
        _float16.is_in_graph |= trains and torch.is_grad_enabled()


def _backward(original: Any, *args: Any, **kwargs: Any) -> None:
    seed = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
    if _float16.is_in_graph and seed is None:
        _float16.unscaled_at = here()
    _float16.is_in_graph = False
    original(*args, **kwargs)


def _watch_scaler() -> None:
    @around(GradScaler, "__init__")
    def build(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        _float16.has_scaler |= scaler._enabled

    @around(GradScaler, "scale")
    def scale(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            _scaled[scaler] = False
        return original(scaler, *args, **kwargs)

    @around(GradScaler, "get_scale")
    def get_scale(original: Any, scaler: GradScaler) -> float:
        if scaler in _scaled:
            _scaled[scaler] = True
        return original(scaler)

    @around(GradScaler, "update")
    def update(original: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        _scaled.pop(scaler, None)
        original(scaler, *args, **kwargs)

    @around(GradScaler, "step")
    def step(original: Any, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(scaler).unscale_ is GradScaler.unscale_
        if scaler.is_enabled() and is_plain and has_fsdp1_shards(held_by(optimizer)):
            report("fsdp-plain-scaler", "This scaler sees one rank's shards, so ranks may disagree about an overflow.")
        return original(scaler, optimizer, *args, **kwargs)


def install() -> None:
    _watch_scaler()
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        setattr(nn.utils.clip_grad, name, around(nn.utils, name)(_clip))
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_module_forward_pre_hook(_note_autocast)
    around(torch.autograd, "backward")(_backward)
