"""Lightning's DDP strategy for launching and collectives, with the recipe in the place of DDP."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from fsdpkit.errors import FsdpkitError
from fsdpkit.integrations.lightning import private
from fsdpkit.integrations.lightning.checkpoint_io import save_atomically
from fsdpkit.integrations.lightning.fallback import choose_before_launch, end_launch
from fsdpkit.integrations.lightning.settings import (
    LIGHTNING_NAMES,
    PRECISIONS,
    OneProcessForEachCopy,
    choose_backend,
    place_to_build,
    settle_precision,
)
from fsdpkit.plan.precision import Precision
from fsdpkit.planner.at_launch import Choice
from fsdpkit.planner.layout import choose_layout
from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.common.optimizers import adopt
from fsdpkit.runtime.fsdp.copying import left_out_of_copies
from fsdpkit.runtime.fsdp.state_dicts import gather_shards, gather_state, settled_state_dict
from fsdpkit.runtime.parallel_model import ParallelModel, find_parallel

_BATCHNORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TrainerMethods(private.NoLauncherForOneProcess, OneProcessForEachCopy, _Base):
    strategy_name = "fsdpkit"
    package: ModuleType
    _applied: ParallelModel

    def __init__(self, preferences: Preferences, **options: Any) -> None:
        self._preferences = self._recipes_preferences = preferences
        self._plugin: Any = None
        self._was_on_meta = False
        self._choice: Choice | None = None
        super().__init__(**options)

    @property
    def precision_plugin(self) -> Any:
        return self._plugin or self.package.plugins.Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._plugin = plugin and settle_precision(plugin, self._preferences, self.package, self.accelerator)

    def before_launch(self, trainer: Any, loader: Any) -> None:
        devices = [device for copy in self._copies for device in copy]
        precision = PRECISIONS[self.precision_plugin.precision]
        # From the recipe each time, since this strategy may have served another model before.
        preferences = self._recipes_preferences
        self._choice = choose_before_launch(trainer, preferences, precision, devices, loader)
        self._preferences = self._choice.applied_to(preferences) if self._choice else preferences
        self.parallel_devices = devices

    def setup_environment(self) -> None:
        end_launch()
        choose_backend(self, self._preferences)
        super().setup_environment()

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        return place_to_build(empty_init)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """Weights on the meta device take no values until they are sharded. Asked before setup and after it."""
        self._was_on_meta |= any(parameter.is_meta for parameter in self.lightning_module.parameters())
        return self._was_on_meta

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self._shard(self.lightning_module)
        self._shard_averages(trainer)
        self.model_to_device()  # metrics, and the module's idea of its device; the weights stay put
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                adopt(optimizer)
        self.setup_precision_plugin()

    def _shard(self, module: Any) -> None:
        precision = PRECISIONS[self.precision_plugin.precision]
        if earlier := getattr(module, "_sharded_by_trainer", None):  # fit, then test
            self._applied = earlier
            self._refuse_new_settings(module, precision)
            return
        reason = "set by the recipe" if self._preferences.precision else "the Trainer's setting"
        layout = choose_layout(
            module,
            self._preferences,
            precision,
            reason,
            self.root_device,
            self.num_processes,
            self.own_devices,
            private.training_loader(module.trainer),
            self._choice,
        )
        if sync_batchnorm := private.sync_batchnorm_plugin(self):
            sync_batchnorm.apply(module)
        self._applied = layout.apply(module)
        with left_out_of_copies(module):
            module._sharded_by_trainer, module._sharded_as = self._applied, self._preferences

    def _shard_averages(self, trainer: Any) -> None:
        """A weight-averaging callback copies the module before it is sharded. Give it a sharded copy."""
        for value in (value for callback in trainer.callbacks for value in vars(callback).values()):
            if isinstance(value, AveragedModel) and not find_parallel(value):
                plain, value.module = value.module, copy.deepcopy(self.lightning_module)
                if value.n_averaged:  # resumed
                    value.module.load_state_dict(plain.state_dict())

    def _refuse_new_settings(self, module: Any, precision: Precision) -> None:
        earlier = self._applied.plan.precision
        unset = precision == "fp32" and not self._preferences.precision and module.trainer.state.fn != "fit"
        lacks_sync = private.sync_batchnorm_plugin(self) and any(isinstance(m, _BATCHNORMS) for m in module.modules())
        if (precision != earlier and not unset) or lacks_sync:
            setting = "sync_batchnorm=False" if lacks_sync else f"precision={LIGHTNING_NAMES[earlier]!r}"
            raise FsdpkitError(
                f"An earlier Trainer sharded this model with {setting}. "
                "Give this Trainer the same, or give it a new model loaded from a checkpoint."
            )
        if module._sharded_as != self._preferences or precision != earlier:
            announce(f"fsdpkit: the model keeps the units and the {earlier} that an earlier Trainer gave it.")

    def teardown(self) -> None:
        # The model stays sharded, for the next call of a Trainer. It would not fit whole.
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("training_step", self.precision_plugin.train_step_context(), args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", self.precision_plugin.val_step_context(), args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", self.precision_plugin.test_step_context(), args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict_step", self.precision_plugin.predict_step_context(), args, kwargs)

    def _step(self, name: str, autocast: AbstractContextManager[None], args: Any, kwargs: Any) -> Any:
        with autocast:
            return self._applied.step(name, getattr(self.lightning_module, name), args, kwargs)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return self._applied.no_sync()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def closure_then_reduce() -> Any:
            loss = closure()
            self._applied.reduction.finish()  # in case the last micro-batch was skipped
            return loss

        return super().optimizer_step(optimizer, closure_then_reduce, model, **kwargs)

    # Checkpoints are Lightning's usual single file, so that the plain module loads them.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return gather_state(settled_state_dict(self.lightning_module), keep=self.is_global_zero)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return gather_state(optimizer.state_dict(), keep=self.is_global_zero)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # save_hyperparameters() also keeps layers that were passed in. Its copy from before sharding can be pickled.
        module = self.lightning_module
        for name, value in module.hparams_initial.items():
            if isinstance(value, nn.Module):
                checkpoint.setdefault(module.CHECKPOINT_HYPER_PARAMS_KEY, {})[name] = value
        checkpoint = gather_shards(checkpoint, keep=self.is_global_zero)  # those that callbacks and hooks added
        save_atomically(self.checkpoint_io, self.package)
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)  # and no move to the GPU, which would undo an offload
