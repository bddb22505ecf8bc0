"""The ways to use one set of preferences."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.integrations import fsdp1
from fsdpkit.integrations.lightning.undecided import UndecidedStrategy
from fsdpkit.planner.layout import choose_layout
from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.common.autocast import default_precision
from fsdpkit.runtime.distributed.ranks import default_device

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.distributed.fsdp import MixedPrecision
    from torch.distributed.fsdp.wrap import CustomPolicy

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Recipe(Preferences):
    """Preferences that apply to any model. Make one with `transformer()`, `convnet()` or `auto()`."""

    def apply(self, model: Model) -> Model:
        """Shard or split `model` in place and return it. Call it on every rank, and build the optimizer afterwards."""
        device = default_device()
        precision, reason = (self.precision, "set by the recipe") if self.precision else default_precision(device)
        if precision == "fp16":
            reason += ", so the training loop needs a torch.amp.GradScaler"
        choose_layout(model, self, precision, reason, device).apply(model)
        return model

    def strategy(self, **options: Any) -> Any:
        """A strategy for Lightning's Trainer or Fabric. `options` are DDPStrategy's, like `timeout`."""
        return UndecidedStrategy(self, options)

    def accelerator(self, **options: Any) -> "Accelerator":
        """An Accelerator whose `prepare` applies the recipe. `options` are Accelerator's own."""
        if find_spec("accelerate") is None:
            raise FsdpkitError("recipe.accelerator() needs Accelerate. Install it with `pip install accelerate`.")
        from fsdpkit.integrations.accelerate import RecipeAccelerator

        return RecipeAccelerator(self, **options)

    def trainer(self, *args: Any, trainer_class: type | None = None, **options: Any) -> Any:
        """Transformers' Trainer, or a subclass of it, that applies the recipe. The arguments are that class's own."""
        if find_spec("transformers") is None or find_spec("accelerate") is None:
            raise FsdpkitError("recipe.trainer() needs Transformers and Accelerate. Install both with pip.")
        from fsdpkit.integrations.transformers_trainer import recipe_trainer_class

        return recipe_trainer_class(self, trainer_class)(*args, **options)

    def auto_wrap_policy(self, model: nn.Module) -> "CustomPolicy":
        """The wrapping of `model` for stock FSDP1. Use it together with `mixed_precision()`."""
        return fsdp1.auto_wrap_policy(model, self)

    def mixed_precision(self) -> "MixedPrecision":
        """Stock FSDP1's mixed precision, with norms, buffers and gradient reduction in fp32."""
        return fsdp1.mixed_precision(self)
