"""Accelerate's own ways to save and load, with whole tensors in its usual files, and never half of a save."""

import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from accelerate import Accelerator
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.drafts import discard, local_path, read_one_save
from fsdpkit.runtime.checkpoint.plain_files import refuse_partial_state, write_file, write_state, write_weights
from fsdpkit.runtime.distributed.barrier import meet_other_ranks
from fsdpkit.runtime.distributed.ranks import on_every_rank, on_first_rank
from fsdpkit.runtime.fsdp.state_dicts import full_state_dict, gather_state
from fsdpkit.structure.weights import find_ties

_NUMBERED = re.compile(r"checkpoint_(\d+)")


class SavingAccelerator(Accelerator):
    _optimizers: list[Any]  # Accelerate's private list of those that it saves

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return full_state_dict(self.unwrap_model(model, keep_torch_compile=False))

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        write = partial(super().save, gather_state(obj, keep=True), safe_serialization=safe_serialization)
        file = local_path(f).resolve() if isinstance(f, str | os.PathLike) else None
        if self._writes_files and file and (file.is_file() or not file.exists()):
            write_file(file, write)
        else:  # a stream or a device
            write(f)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        folder, state, save_model = local_path(save_directory), self.get_state_dict(model), super().save_model
        if self._writes_files:
            with patch.object(self, "get_state_dict", lambda _: state):
                write_weights(folder, lambda draft: save_model(model, str(draft), *args, **kwargs))

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        """As Accelerate's, but an earlier save is replaced or deleted only once this one is whole."""
        configuration = self.project_configuration
        is_numbered = configuration.automatic_checkpoint_naming
        folder = local_path(self._numbered_home / f"checkpoint_{self.save_iteration}" if is_numbered else output_dir)
        meet_other_ranks()
        if is_numbered and any(on_every_rank(folder.exists)):
            raise FsdpkitError(
                f"Checkpoint directory {folder} already exists. Set accelerator.project_configuration.iteration "
                "to the number to go on with."
            )

        # Gathered before any file is written, so that a rank whose disk is full leaves none waiting in a gather.
        gathered = {each.optimizer: gather_state(each.state_dict(), self._writes_files) for each in self._optimizers}
        save_state = super().save_state
        with ExitStack() as stack:
            for optimizer in gathered:
                stack.enter_context(optimizer.register_state_dict_post_hook(lambda own, _: gathered[own]))
            stack.enter_context(patch.object(configuration, "automatic_checkpoint_naming", False))
            # Accelerate counts the save on each rank that has written its part, even if another has failed.
            stack.enter_context(patch.object(configuration, "iteration", configuration.iteration))
            write_state(folder, lambda draft: on_every_rank(partial(save_state, str(draft), *args, **kwargs)))
        configuration.iteration += 1
        if is_numbered and configuration.total_limit is not None:
            on_first_rank(lambda: self._keep_to_the_limit(folder))
        return folder if is_numbered else Path(output_dir).expanduser()

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            if not (numbered := on_first_rank(self._numbered_saves)):
                raise FileNotFoundError(f"{self._numbered_home} holds no checkpoint. Call save_state() first.")
            input_dir = numbered[-1]
        # Whole optimizer state would not fit a GPU.
        load_state = partial(super().load_state, input_dir, *args, **{"map_location": "cpu"} | kwargs)
        if input_dir is None:
            return load_state()  # which says what is missing
        folder = local_path(input_dir)

        def read() -> None:
            refuse_partial_state(folder)
            on_every_rank(load_state)

        meet_other_ranks()
        with self.register_load_state_pre_hook(_load_weights):  # last, since the script's hooks may take models away
            return read_one_save(folder, read)

    @property
    def _writes_files(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    @property
    def _numbered_home(self) -> Path:
        return local_path(self.project_dir) / "checkpoints"

    def _numbered_saves(self) -> list[Path]:
        saves = [
            (int(match[1]), path) for path in self._numbered_home.glob("*") if (match := _NUMBERED.fullmatch(path.name))
        ]
        return [path for _, path in sorted(saves)]

    def _keep_to_the_limit(self, newest: Path) -> None:
        """Accelerate would delete before it writes, so that with `total_limit=1` a kill left no checkpoint."""
        earlier = [path for path in self._numbered_saves() if path != newest]
        for path in earlier[: max(len(earlier) + 1 - self.project_configuration.total_limit, 0)]:
            discard(path)


def _load_weights(models: list[nn.Module], folder: str) -> None:
    """Load the weights in Accelerate's stead, since its loader inspects storage, which DTensors lack."""
    for index, model in enumerate(models):
        suffix = f"_{index}" if index else ""
        file = Path(folder, f"model{suffix}.safetensors")
        if file.exists():
            state = safetensors.torch.load_file(file)
        else:
            state = torch.load(Path(folder, f"pytorch_model{suffix}.bin"), map_location="cpu")
        for names in find_ties(model):  # safetensors keeps one name of each
            if saved := next((name for name in names if name in state), None):
                state.update(dict.fromkeys(names, state[saved]))
        model.load_state_dict(state)
    models.clear()
