"""Accelerate's, Lightning's and Transformers' own checkpoints are all of one save, or are refused."""

import json
import os
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from fsdpkit.runtime.checkpoint.plain_files import RECORD
from fsdpkit.runtime.distributed.ranks import on_first_rank
from tests.integrations.test_accelerate import new_accelerator
from tests.integrations.test_lightning import QUIET

pytestmark = pytest.mark.ranks(2)


def prepared(**options):
    accelerator, model = new_accelerator(recipes.auto(), **options), nn.Linear(2, 2)
    return accelerator, accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]


def save_as(value, accelerator, model, *args, **kwargs):
    nn.init.constant_(model.weight, value)
    return accelerator.save_state(*args, **kwargs)


def loaded(accelerator, model, *args):
    nn.init.zeros_(model.weight)
    accelerator.load_state(*args)
    return fsdpkit.full_state_dict(model)["weight"].unique().item()


def test_no_file_of_an_earlier_save_is_taken_for_the_new_one(tmp_path):
    accelerator, model = prepared()
    on_first_rank(lambda: [(tmp_path / name).write_text("mine") for name in ("random_states_2.pkl", "notes")])
    save_as(1, accelerator, model, tmp_path)
    save_as(2, accelerator, model, tmp_path, safe_serialization=False)
    assert loaded(accelerator, model, tmp_path) == 2
    kept = {"notes", "random_states_2.pkl.superseded", RECORD}
    ours = {"pytorch_model.bin", "optimizer.bin", "random_states_0.pkl", "random_states_1.pkl"}
    assert set(os.listdir(tmp_path)) == kept | ours
    dist.barrier()
    on_first_rank((tmp_path / "random_states_1.pkl").unlink)
    with pytest.raises(FsdpkitError, match="is damaged: random_states_1.pkl is missing"):
        accelerator.load_state(tmp_path)
    for call in (accelerator.save_state, accelerator.load_state, lambda url: accelerator.save_model(model, url)):
        with pytest.raises(FsdpkitError, match="is a URL"):
            call("s3://bucket/run")


def test_numbered_saves_are_deleted_only_after_the_next_is_whole(tmp_path):
    from accelerate.utils import ProjectConfiguration

    settings = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
    accelerator, model = prepared(project_config=settings)
    assert save_as(1, accelerator, model) == tmp_path / "checkpoints/checkpoint_0"
    failing = patch("torch.save", side_effect=OSError("No space left") if dist.get_rank() == 0 else torch.save)
    with failing, pytest.raises((OSError, FsdpkitError), match="No space"):
        save_as(2, accelerator, model)
    assert loaded(accelerator, model) == 1
    assert save_as(3, accelerator, model) == tmp_path / "checkpoints/checkpoint_1"
    assert loaded(accelerator, model) == 3 and os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]


def test_machines_with_a_disk_each(tmp_path):
    from accelerate import PartialState
    from accelerate.utils import ProjectConfiguration

    accelerator, model = prepared(project_config=ProjectConfiguration(save_on_each_node=True))
    folder = tmp_path / f"machine{dist.get_rank()}" / "state"
    with patch.object(PartialState, "is_local_main_process", True):
        save_as(1, accelerator, model, folder)
        shutil.copytree(folder, folder.with_name("earlier"))
        save_as(2, accelerator, model, folder)
    assert loaded(accelerator, model, folder) == 2
    with pytest.raises(FsdpkitError, match="The machines hold different saves"):
        accelerator.load_state(folder.with_name("earlier") if dist.get_rank() else folder)


def test_hooks_that_save_the_model_themselves(tmp_path):
    accelerator, model = prepared()
    accelerator.register_save_state_pre_hook(
        lambda _, weights, folder: (weights.pop(), fsdpkit.export(model, f"{folder}/net"))
    )
    accelerator.register_load_state_pre_hook(lambda models, folder: fsdpkit.load(f"{folder}/net", models.pop()))
    for value in (1, 2):
        save_as(value, accelerator, model, tmp_path)
    assert loaded(accelerator, model, tmp_path) == 2 and not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("in_background", [False, True])
def test_lightning_renames_its_file_into_place(in_background, tmp_path):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            self.trainer.save_checkpoint(tmp_path / "new" / "last.ckpt")
            self.trainer.save_checkpoint("memory://last.ckpt")
            return self.layer(torch.ones(1)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    plugins = [pl.plugins.AsyncCheckpointIO()] if in_background else []
    options = QUIET | {"enable_checkpointing": False, "max_epochs": 1, "plugins": plugins}
    # Lightning's own way, which copies if the temporary folder is on another file system.
    with patch("shutil.move", side_effect=AssertionError("moved from the temporary folder")):
        pl.Trainer(devices=2, strategy=recipes.auto().strategy(), **options).fit(Module(), [0])
    if dist.get_rank() == 0:
        assert os.listdir(tmp_path / "new") == ["last.ckpt"]
        for path in (tmp_path / "new" / "last.ckpt", "memory://last.ckpt"):
            assert Module.load_from_checkpoint(path).layer.weight.shape == (1, 1)


def test_transformers_checkpoints_appear_whole_under_their_usual_paths(tmp_path):
    import transformers

    from fsdpkit.integrations.transformers_checkpoints import PRIVATE_METHODS

    assert set(PRIVATE_METHODS) <= vars(transformers.Trainer).keys()
    events = []

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            return (model(inputs["input"]).sum(), {}) if return_outputs else model(inputs["input"]).sum()

        def evaluate(self, *_, **__):
            return {"eval_loss": self.state.global_step}  # so the first is the best

        def _save_rng_state(self, output_dir):
            events.append((tmp_path / f"checkpoint-{self.state.global_step}").exists())
            super()._save_rng_state(output_dir)

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            events.append((tmp_path / f"checkpoint-{self.state.global_step}/rng_state_1.pth").exists())

    def trainer(folder):
        options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, max_steps=3, save_steps=1, save_total_limit=2, **options
        )
        data = [{"input": torch.ones(2)}] * 64
        return recipes.auto().trainer(
            nn.Linear(2, 2), arguments, trainer_class=Own, train_dataset=data, eval_dataset=data
        )

    trainer(tmp_path).train()
    dist.barrier()
    assert events == [False, True] * 3 and sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-3"]
    for name in os.listdir(tmp_path):
        best = json.loads((tmp_path / name / "trainer_state.json").read_text())["best_model_checkpoint"]
        assert best == str(tmp_path / "checkpoint-1")
    dist.barrier()
    on_first_rank((tmp_path / "checkpoint-3/optimizer.pt").unlink)
    with pytest.raises(FsdpkitError, match="optimizer.pt is missing"):
        trainer(tmp_path).train(resume_from_checkpoint=True)
    with pytest.MonkeyPatch.context() as patches, pytest.raises(FsdpkitError, match="is a URL"):
        patches.chdir(tmp_path)
        trainer("s3://bucket/run").train()
