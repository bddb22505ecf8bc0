"""Run a training script on one virtual GPU to its first optimizer step, and take a workload from what it did."""

import gc
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fsdpkit.errors import FsdpkitError
from fsdpkit.planner import layout
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.search.loss_recording import Recorder
from fsdpkit.planner.search.workload import Workload, copy_to_cpu
from fsdpkit.runtime.common.autocast import DTYPES
from fsdpkit.simulator.process.patching import around, when_imported

_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


@dataclass
class _Seen:
    recorder: Recorder
    # For a model that a recipe has changed: a copy from before, and the recipe.
    before: dict[nn.Module, tuple[nn.Module, Preferences]] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    loss: int | None = None
    backwards: int = 0
    zeroed_after_forward: bool = False
    is_over: bool = False


@dataclass(frozen=True)
class _OptimizerLike:
    kind: type[Optimizer]
    groups: tuple[dict[str, Any], ...]  # with names in the place of parameters
    settings: dict[str, Any]

    @staticmethod
    def of(optimizer: Optimizer, names: dict[int, str]) -> "_OptimizerLike":
        groups = [g | {"params": [names[id(p)] for p in g["params"] if id(p) in names]} for g in optimizer.param_groups]
        accepted = inspect.signature(type(optimizer)).parameters
        settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
        return _OptimizerLike(type(optimizer), tuple(group for group in groups if group["params"]), settings)

    @property
    def weights(self) -> set[str]:
        return {name for group in self.groups for name in group["params"]}

    def build(self, model: nn.Module) -> Optimizer:
        weights = dict(model.named_parameters())
        groups = [group | {"params": [weights[name] for name in group["params"]]} for group in self.groups]
        return self.kind(groups, **self.settings)


def run_to_first_step(script: str, arguments: Sequence[str], then: Callable[[Workload], None]) -> None:
    os.environ.update(_ONE_RANK)
    sys.argv[:], sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    seen = _Seen(Recorder())
    _keep_to_one_gpu(seen)

    @around(torch.autograd, "backward")
    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not seen.is_over:
            seen.loss = seen.recorder.key_of(tensors if isinstance(tensors, torch.Tensor) else tensors[0])
            seen.backwards += 1
        original(tensors, *args, **kwargs)

    @around(Optimizer, "__init__")
    def note_optimizer(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not seen.is_over:
            seen.optimizers.append(optimizer)

    @around(Optimizer, "zero_grad")
    def zero_grad(original: Any, *args: Any, **kwargs: Any) -> None:
        seen.zeroed_after_forward |= bool(seen.recorder.called) and not seen.backwards
        seen.backwards = 0
        original(*args, **kwargs)

    def after_step(optimizer: Optimizer, *_: Any) -> None:
        if not seen.is_over:
            seen.is_over = True
            seen.recorder.stop()
            then(_workload(seen, optimizer))

    register_optimizer_step_post_hook(after_step)
    with seen.recorder:
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def _keep_to_one_gpu(seen: _Seen) -> None:
    """The script's own layout is the very thing that is being chosen."""

    def on_one_gpu(model: nn.Module, preferences: Preferences) -> Preferences:
        if seen.is_over:
            return preferences
        seen.before.setdefault(model, (copy_to_cpu(model), preferences))
        return Preferences(precision=preferences.precision, parallelism="replicate")

    layout.intercept(on_one_gpu)
    around(torch.multiprocessing, "spawn")(lambda _, fn, args=(), *__, **___: fn(0, *args))
    nn.DataParallel.forward = lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)  # type: ignore[method-assign]

    def without_fsdp(fsdp: Any) -> None:
        around(fsdp, "fully_shard")(
            lambda original, module, **kwargs: (
                module.cuda()
                if isinstance(module, nn.Module) and not any(p.is_meta for p in module.parameters())
                else module
            )
        )

        @around(fsdp.FullyShardedDataParallel, "__init__")
        def refuse(*_: Any, **__: Any) -> None:
            raise FsdpkitError("The script flattens its model with FSDP1. Plan for the model itself: FILE:CLASS.")

    def one_device(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        is_recipe = type(kwargs.get("strategy")).__module__.startswith("fsdpkit.")
        kwargs |= {"devices": 1, "num_nodes": 1, "strategy": kwargs["strategy"] if is_recipe else "auto"}
        original(trainer, *args, **kwargs)

    when_imported("torch.distributed.fsdp", without_fsdp)
    for package, owner in (
        ("lightning.pytorch", "Trainer"),
        ("pytorch_lightning", "Trainer"),
        ("lightning.fabric", "Fabric"),
    ):
        when_imported(package, lambda module, owner=owner: around(getattr(module, owner), "__init__")(one_device))  # type: ignore[misc]


def _workload(seen: _Seen, optimizer: Optimizer) -> Workload:
    model = _find_model(seen, optimizer)
    recording, batch = seen.recorder.cut(model, seen.loss)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    optimizers = [_OptimizerLike.of(optimizer, names)]
    pristine, preferences = seen.before.get(model) or (copy_to_cpu(model), Preferences())
    used: Any = next((name for name, dtype in DTYPES.items() if dtype == seen.recorder.autocast_dtype), "fp32")
    remarks = []
    if recording.loss is None:
        remarks.append("The script's loss could not be followed, so the mean of the model's output stands in for it.")
    for other in (_OptimizerLike.of(each, names) for each in seen.optimizers):
        if other.weights and all(other.weights.isdisjoint(known.weights) for known in optimizers):
            optimizers.append(other)
            for name in other.weights:  # a GAN freezes them while its other half steps
                pristine.get_parameter(name).requires_grad_(True)
    if len(optimizers) > 1:
        remarks.append("Only the activations of the first optimizer's step were counted.")
    outside = [m for m in seen.recorder.called if any(id(p) not in names for p in m.parameters())]
    if outside:
        remarks.append(f"Not counted: the weights of {type(outside[0]).__name__}, which is no part of the model.")
    return Workload(
        pristine,
        batch,
        recording,
        lambda twin: [each.build(twin) for each in optimizers],
        replace(preferences, precision=preferences.precision or used),
        seen.zeroed_after_forward or seen.backwards > 1,
        recording.arguments_of_model,
        tuple(remarks),
    )


def _find_model(seen: _Seen, optimizer: Optimizer) -> nn.Module:
    """The smallest module that holds the optimizer's weights and all that the script called of their model."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

    def holds_all(module: nn.Module) -> bool:
        return held <= {id(parameter) for parameter in module.parameters()}

    if known := [module for module in (*seen.before, *seen.recorder.called) if holds_all(module)]:
        return known[0]
    everything = [
        thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module) and "_modules" in vars(thing)
    ]
    if found := [module for module in everything if holds_all(module)]:
        return min(found, key=lambda module: len(list(module.modules())))
    raise FsdpkitError("The optimizer's weights are in no single module. Put the parts in one, such as a ModuleDict.")
