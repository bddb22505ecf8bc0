"""Fabric's DDP strategy for launching and collectives, with the recipe in the place of DDP."""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from fsdpkit.integrations.lightning import private
from fsdpkit.integrations.lightning.checkpoint_io import save_atomically
from fsdpkit.integrations.lightning.settings import (
    PRECISIONS,
    OneProcessForEachCopy,
    choose_backend,
    place_to_build,
    settle_precision,
)
from fsdpkit.planner.layout import choose_layout
from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.common.optimizers import adopt
from fsdpkit.runtime.fsdp.state_dicts import gather_shards, gather_state, settled_state_dict
from fsdpkit.runtime.parallel_model import find_parallel

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class FabricMethods(private.NoLauncherForOneProcess, OneProcessForEachCopy, _Base):
    package: ModuleType

    def __init__(self, preferences: Preferences, **options: Any) -> None:
        self._preferences = preferences
        self._plugin: Any = None
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        super().__init__(**options)
        private.control_backward_sync(self, _no_backward_sync)

    @property
    def precision(self) -> Any:
        return self._plugin or self.package.plugins.Precision()

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self._plugin = plugin and settle_precision(plugin, self._preferences, self.package, self.accelerator)

    def setup_environment(self) -> None:
        choose_backend(self, self._preferences)
        super().setup_environment()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        return place_to_build(empty_init)

    def module_to_device(self, module: nn.Module) -> None:
        if find_parallel(module) or next(module.parameters(), None) is None:  # any other is about to be sharded
            module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        precision = PRECISIONS[self.precision.precision]
        reason = "set by the recipe" if self._preferences.precision else "Fabric's setting"
        choose_layout(
            module, self._preferences, precision, reason, self.root_device, self.num_processes, self.own_devices
        ).apply(module)
        for optimizer in self._optimizers:  # any that was set up first
            adopt(optimizer)
        return module.to(self.root_device)  # metrics and the like; sharded weights stay put

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt(optimizer)
        self._optimizers.add(optimizer)
        return optimizer

    # Checkpoints are Fabric's usual single file.

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return gather_state(settled_state_dict(module), keep=self.is_global_zero)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return gather_state(optimizer.state_dict(), keep=self.is_global_zero)

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Scripts also pass what `state_dict()` gave them."""
        save_atomically(self.checkpoint_io, self.package)
        super().save_checkpoint(path, gather_shards(state, keep=self.is_global_zero), *args, **kwargs)


def _no_backward_sync(module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
    return find_parallel(module)[0].no_sync() if enabled else nullcontext()
