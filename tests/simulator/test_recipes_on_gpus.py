"""The recipes' CUDA branches, on two virtual GPUs."""

import pytest
import torch

import fsdpkit
from fsdpkit import recipes
from tests import test_gpu
from tests.models import CASES
from tests.parity import LAYOUTS, TIGHT, assert_trains_alike, pair
from tests.simulator.places import two_ranks

pytestmark = two_ranks


@pytest.mark.parametrize(("precision", "layout"), [("fp32", "default"), ("bf16", "checkpointed"), ("fp16", "tight")])
@pytest.mark.parametrize("name", ["stem_and_pairs", "bert_huge_vocabulary", "unet3d", "llama", "t5", "resnet"])
def test_gradients_match(name, precision, layout):
    plain, sharded = pair(CASES[name].build, precision, **LAYOUTS[layout])
    assert all(parameter.is_cuda for parameter in sharded.parameters())
    assert_trains_alike(plain, sharded, CASES[name], precision)


@pytest.mark.parametrize("cpu_offload", [False, True])
def test_a_scaled_and_clipped_step_saves_and_loads(cpu_offload, shared_folder):
    test_gpu.test_a_scaled_and_clipped_step_saves_and_loads(cpu_offload, shared_folder, 2)


@pytest.fixture
def shared_folder(tmp_path):
    return tmp_path.parent.parent / tmp_path.name  # each rank has a tmp_path of its own


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_lightning(precision):
    import lightning.pytorch as pl

    from tests.integrations.test_lightning import classifier_class, loader

    model = classifier_class("lightning.pytorch")()
    options = {"logger": False, "enable_checkpointing": False, "gradient_clip_val": 1.0, "sync_batchnorm": True}
    trainer = pl.Trainer(
        devices=2, precision=precision, strategy=recipes.auto(**TIGHT).strategy(), max_epochs=8, **options
    )
    before = trainer.validate(model, loader(8))[0]["loss"]
    trainer.fit(model, loader(8))
    assert fsdpkit.describe(model).device == torch.device("cuda", trainer.local_rank)
    assert trainer.validate(model, loader(8))[0]["loss"] < before


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_accelerate(precision):
    test_gpu.test_accelerate(precision)
