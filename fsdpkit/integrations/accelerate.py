"""An Accelerator whose `prepare` applies a recipe. Saved state keeps Accelerate's usual files."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import InitProcessGroupKwargs
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdpkit.errors import FsdpkitError, nearest
from fsdpkit.integrations.accelerate_saving import SavingAccelerator
from fsdpkit.plan.precision import Precision, agree
from fsdpkit.planner.layout import Layout, choose_layout
from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.common.optimizers import adopt
from fsdpkit.runtime.distributed.ranks import backend_for, launched_as
from fsdpkit.runtime.parallel_model import computing

_PRECISIONS: dict[str, Precision] = {"bf16": "bf16", "fp16": "fp16", "no": "fp32"}
_RIVAL_PLUGINS = {
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "deepspeed_plugin": "ACCELERATE_USE_DEEPSPEED",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}


class RecipeAccelerator(SavingAccelerator):
    scaler: torch.amp.GradScaler | None

    def __init__(self, preferences: Preferences, **options: Any) -> None:
        _refuse_rivals(options)
        self._preferences = preferences
        self._precision = _settle_precision(preferences, options.get("mixed_precision"))
        # Ordered sets that keep nothing alive.
        self._sharded_models: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()
        self._sharded_optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        options["mixed_precision"] = "no" if self._precision == "fp32" else self._precision
        # Without this, each process that a launcher starts on a CPU believes that it is alone.
        options["cpu"] = options.get("cpu") or not torch.cuda.is_available()
        if preferences.cpu_offload and not options["cpu"] and launched_as()[1] > 1:
            options["kwargs_handlers"] = _with_cpu_collectives(options.get("kwargs_handlers") or [])
        super().__init__(**options)

        if self._precision == "fp16" and self.scaler is None:  # Accelerate drops fp16 on a CPU
            self.native_amp = True
            scaler_options = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.scaler = torch.amp.GradScaler("cpu", **scaler_options)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = [arg for arg in args if isinstance(arg, nn.Module)]
        loader = next((arg for arg in args if isinstance(arg, DataLoader)), None)
        if len(models) == 1 and loader is not None:  # of several models, none has the GPUs to itself
            self.shard(models[0], lambda: loader)
        # All are planned first, so that a refusal leaves all as they were.
        for model in models[1:]:
            if self._needs_sharding(model):
                self._plan(model)
        # Models before optimizers, in whatever order they were passed.
        for model in models:
            self.shard(model)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        self.shard(model)
        model.to(self.device)  # metrics and the like; sharded weights stay put
        # evaluation_mode keeps Accelerate from wrapping the model in DDP.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        inner = getattr(optimizer, "optimizer", optimizer)
        adopt(inner)
        self._sharded_optimizers[inner] = None
        return super().prepare_optimizer(optimizer, device_placement=False)

    def _needs_sharding(self, model: nn.Module) -> bool:
        return model not in self._sharded_models and next(model.parameters(), None) is not None

    def _plan(self, model: nn.Module, get_loader: Callable[[], Any] | None = None) -> Layout:
        reason = "set by the recipe" if self._preferences.precision else "the Accelerator's setting"
        return choose_layout(
            model, self._preferences, self._precision, reason, self._rank_device, get_loader=get_loader
        )

    def shard(self, model: nn.Module, get_loader: Callable[[], Any] | None = None) -> None:
        """Apply the recipe, unless that is done. `prepare` does so itself."""
        if self._needs_sharding(model):
            self._plan(model, get_loader).apply(model)
            self._sharded_models[model] = None
            for optimizer in self._sharded_optimizers:
                adopt(optimizer)

    @property
    def _rank_device(self) -> torch.device:
        """`self.device` as tensors report theirs: a GPU has an index, and the CPU has none."""
        return torch.empty(0, device=self.device).device

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """As Accelerate's. Inside it, the script may also compute with the models' weights itself."""
        with ExitStack() as stack:
            for model in self._sharded_models:
                stack.enter_context(computing(model))
            stack.enter_context(super().autocast(autocast_handler))
            yield

    def end_training(self) -> None:
        """Leaves the process group until exit, since many scripts save the weights after this."""
        for tracker in self.trackers:
            tracker.finish()


def _refuse_rivals(options: dict[str, Any]) -> None:
    for option, variable in _RIVAL_PLUGINS.items():
        if options.get(option) is not None or os.environ.get(variable, "").lower() == "true":
            raise FsdpkitError(
                f"A recipe shards the model itself, so it cannot be combined with {option}= or {variable}, which "
                "`accelerate config` sets. Remove that, and launch with `accelerate launch --multi_gpu` or torchrun."
            )


def _settle_precision(preferences: Preferences, written: object) -> Precision:
    setting = f"accelerator(mixed_precision={written!r})"
    # `accelerate launch` sets this to "no" when nothing was asked for.
    if written is None and (launched := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        written, setting = launched, f"`accelerate launch --mixed_precision {launched}`"
    if written is not None and str(written) not in _PRECISIONS:
        raise FsdpkitError(f"{setting} is not supported. {nearest(str(written).replace('fp32', 'no'), _PRECISIONS)}")
    return agree(preferences.precision, _PRECISIONS.get(str(written)), setting) or "fp32"


def _with_cpu_collectives(handlers: list[Any]) -> list[Any]:
    backend = backend_for(torch.device("cuda"), cpu_offload=True)
    given = next((h for h in handlers if isinstance(h, InitProcessGroupKwargs)), InitProcessGroupKwargs())
    return [*(h for h in handlers if h is not given), dataclasses.replace(given, backend=backend)]
