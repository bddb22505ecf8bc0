"""Transformers' Trainer on a recipe's Accelerator. Its checkpoints keep their usual files.

The Trainer has no public way to take another Accelerator or to gather what it saves, so this overrides
the private methods in `PRIVATE_METHODS`. tests/test_private_hooks.py fails when one goes.
"""

from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import transformers
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.integrations.accelerate import RecipeAccelerator
from fsdpkit.integrations.transformers_checkpoints import WholeCheckpoints
from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.distributed.ranks import expected_ranks
from fsdpkit.runtime.fsdp.state_dicts import gather_state, settled_state_dict

PRIVATE_METHODS = ("_move_model_to_device", "_save", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
GPU_COUNT = "_n_gpu"  # of TrainingArguments

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def recipe_trainer_class(preferences: Preferences, base: type | None) -> type:
    base = transformers.Trainer if base is None else base
    if not (isinstance(base, type) and issubclass(base, transformers.Trainer)):
        raise FsdpkitError(f"trainer_class= takes a subclass of transformers.Trainer, not {base!r:.80}.")
    # Below the user's class, whose own `_save_checkpoint` then finds the checkpoint in its usual place.
    bases = (WholeCheckpoints,) if base is transformers.Trainer else (base, WholeCheckpoints)
    return type(base.__name__, (_TrainerMethods, *bases), {"_preferences": preferences})


class _TrainerMethods(_Base):
    _preferences: Preferences

    def create_accelerator_and_postprocess(self) -> None:
        if self._preferences.splits and self.args.n_gpu > 1:
            setattr(self.args, GPU_COUNT, 1)  # or it would multiply the batch and wrap the model in DataParallel
        _refuse_other_launches(self.args)

        def accelerator(mixed_precision: str | None = None, **options: Any) -> RecipeAccelerator:
            written = None if mixed_precision == "no" else mixed_precision  # "no" is what the Trainer makes of unset
            return RecipeAccelerator(self._preferences, mixed_precision=written, cpu=self.args.use_cpu, **options)

        with patch("transformers.trainer.Accelerator", accelerator):
            super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, model: nn.Module, _device: torch.device) -> None:
        self.accelerator.shard(model)  # it would not fit whole

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        state = gather_state(settled_state_dict(self.model), keep=self.args.should_save)
        with patch.object(self, "_save", partial(self._save, state_dict=state)):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = gather_state(self.optimizer.state_dict(), keep=self.args.should_save)
        with patch.object(self.optimizer, "state_dict", lambda: state):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        load: Any = torch.load
        # The Trainer would read the whole of the optimizer's state onto each GPU.
        with patch("torch.load", lambda file, **options: load(file, **options | {"map_location": "cpu"})):
            super()._load_optimizer_and_scheduler(checkpoint)


def _refuse_other_launches(arguments: Any) -> None:
    if arguments.n_gpu > 1:
        raise FsdpkitError(
            f"This one process sees {arguments.n_gpu} GPUs, so the Trainer would use DataParallel. "
            f"Launch with `torchrun --nproc-per-node {arguments.n_gpu}`."
        )
    if arguments.world_size != expected_ranks():
        raise FsdpkitError(
            f"There are {expected_ranks()} ranks, but the Trainer counts {arguments.world_size}. "
            "On CPUs, set TrainingArguments(use_cpu=True)."
        )
