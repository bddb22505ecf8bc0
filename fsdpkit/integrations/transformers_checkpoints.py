"""Have Transformers' Trainer write each checkpoint aside, so that a `checkpoint-N` folder is whole or is not there.

The Trainer has no public way to do that, so this overrides the private methods in `PRIVATE_METHODS`.
tests/runtime/checkpoint/test_library_saves.py fails when one goes.
"""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import transformers
from transformers import trainer_utils

from fsdpkit.runtime.checkpoint.drafts import discard, local_path, read_one_save
from fsdpkit.runtime.checkpoint.plain_files import refuse_partial_state, write_state, write_weights
from fsdpkit.runtime.distributed.ranks import on_every_rank

PRIVATE_METHODS = ("_save_checkpoint", "_get_output_dir", "_push_from_checkpoint", "_load_from_checkpoint", "_save")


class WholeCheckpoints(transformers.Trainer):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.save_strategy != "no":
            local_path(str(self.args.output_dir))  # a URL is refused now, and not at the first checkpoint
        return super().train(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        run = self._get_output_dir(trial=trial)
        folder = os.path.join(run, f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        save_checkpoint = super()._save_checkpoint

        def write(draft: Path) -> None:
            """The draft has the checkpoint's name, so its parent stands in for the run's folder."""
            with (
                patch.object(self, "_get_output_dir", lambda trial: str(draft.parent)),
                patch.object(self, "_push_from_checkpoint", lambda _: None),
            ):
                save_checkpoint(model, trial, *args, **kwargs)
            if self.state.best_model_checkpoint == str(draft):
                self.state.best_model_checkpoint = folder
                if self.args.should_save:
                    self.state.save_to_json(str(draft / transformers.trainer.TRAINER_STATE_NAME))

        write_state(local_path(folder), write)
        if self.args.push_to_hub:
            self._push_from_checkpoint(folder)
        if self.args.should_save:
            self._delete_oldest(run)

    def _delete_oldest(self, run: str) -> None:
        """The Trainer chooses them. Deleted file by file, one might be left without its optimizer, and would resume."""
        at_once = SimpleNamespace(rmtree=lambda path, **_: discard(Path(path)))
        if hasattr(self, "_rotate_checkpoints"):  # Transformers 5.0
            with patch.object(transformers.trainer, "shutil", at_once):
                self._rotate_checkpoints(use_mtime=True, output_dir=run)
            return
        with patch.object(trainer_utils, "shutil", at_once):
            trainer_utils.rotate_checkpoints(
                output_dir=run,
                save_total_limit=self.args.save_total_limit,
                best_model_checkpoint=self.state.best_model_checkpoint,
                use_mtime=True,
            )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder, save = local_path(str(output_dir or self.args.output_dir)), super()._save
        if self.args.should_save:
            write_weights(folder, lambda draft: save(str(draft), state_dict))
        else:
            save(output_dir, state_dict)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        folder, load = local_path(resume_from_checkpoint), super()._load_from_checkpoint

        def read() -> None:
            refuse_partial_state(folder)
            on_every_rank(lambda: load(resume_from_checkpoint, *args, **kwargs))

        read_one_save(folder, read)
