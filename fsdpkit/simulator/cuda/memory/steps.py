"""Follow the optimizers: learn what each tensor is for, report the peaks, and stop at the limit on steps."""

import gc
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fsdpkit.simulator.cuda.memory import accounting, storages
from fsdpkit.simulator.outcome import Use
from fsdpkit.simulator.process import ending, link
from fsdpkit.simulator.process.link import SIMULATION
from fsdpkit.simulator.process.patching import around


@dataclass
class _Progress:
    steps: int = 0
    outermost: Optimizer | None = None  # one optimizer may step others


_progress = _Progress()


def _mark(tensors: Iterable[Any], use: Use) -> None:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and (allocation := storages.record_of(storages.innermost(tensor)).allocation):
            allocation.use = use


def _mark_parameters(parameters: list[Tensor]) -> None:
    _mark((parameter.grad for parameter in parameters if parameter.is_leaf), Use.GRADIENTS)
    _mark(parameters, Use.WEIGHTS)


def _mark_optimizer(optimizer: Optimizer) -> None:
    with torch._C.DisableTorchFunction():
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        _mark((value for state in states for value in state.values()), Use.OPTIMIZER)
        _mark_parameters([parameter for group in optimizer.param_groups for parameter in group["params"]])


def _report() -> None:
    link.tell("usage", os.getpid(), tuple(state.usage() for state in accounting.in_use()), _progress.steps)


def _report_at_the_end() -> None:
    """The end may come before any step, so this looks for the models and optimizers itself."""
    if not accounting.in_use() or torch.cuda._is_in_bad_fork():
        return
    with torch._C.DisableTorchFunction():
        for thing in gc.get_objects():
            if issubclass(kind := type(thing), nn.Module):
                members = vars(thing)
                _mark(members.get("_buffers", {}).values(), Use.WEIGHTS)
                parameters = members.get("_parameters", {}).values()
                _mark_parameters([p for p in parameters if p is not None and not nn.parameter.is_lazy(p)])
            elif issubclass(kind, Optimizer) and "param_groups" in vars(thing):
                _mark_optimizer(thing)
    _report()


def _stop_if_done(*_: Any) -> None:
    if SIMULATION.steps is not None and _progress.steps >= SIMULATION.steps and _progress.outermost is None:
        ending.stop()


def _outside_the_step(closure: Any) -> Any:
    """Lightning runs forward and backward inside `step`."""

    def run() -> Any:
        accounting.phase.in_optimizer = False
        try:
            return closure()
        finally:
            accounting.phase.in_optimizer = True

    return run if callable(closure) else closure


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    _stop_if_done()
    if _progress.outermost is None:
        _progress.outermost, accounting.phase.in_optimizer = optimizer, True
    _mark_optimizer(optimizer)
    closures = {name: _outside_the_step(kwargs[name]) for name in {"closure"} & set(kwargs)}
    return (args[0], *map(_outside_the_step, args[1:2]), *args[2:]), kwargs | closures


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _mark_optimizer(optimizer)
    if _progress.outermost is optimizer:
        _progress.outermost, accounting.phase.in_optimizer = None, False
        _progress.steps += 1
        _report()
        if _progress.steps == SIMULATION.steps:  # let the script log this step, and stop it as it begins another
            nn.modules.module.register_module_forward_pre_hook(_stop_if_done)
            around(torch.autograd, "backward")(lambda *_, **__: ending.stop())


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    ending.PROCESS.last_words.append(_report_at_the_end)
