"""What only a real GPU can confirm. One rank uses NCCL; two use it on two GPUs, and share one GPU over gloo."""

import pytest
import torch

import fsdpkit
from fsdpkit import recipes
from tests.models import CASES
from tests.parity import LAYOUTS, TIGHT, assert_same_weights, assert_trains_alike, batches, pair
from tests.runtime import test_unchanged_models as awkward

pytestmark = pytest.mark.gpu
on_one_rank_and_two = pytest.mark.parametrize("_", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 2)])


@on_one_rank_and_two
@pytest.mark.parametrize(("precision", "layout"), [("fp32", "default"), ("bf16", "checkpointed"), ("fp16", "tight")])
@pytest.mark.parametrize("name", [name for name in CASES if name != "two_halves"])
def test_gradients_match(name, precision, layout, _):
    assert_trains_alike(*pair(CASES[name].build, precision, **LAYOUTS[layout]), CASES[name], precision)


@on_one_rank_and_two
@pytest.mark.parametrize("build", awkward.MODELS)
def test_awkward_models(build, _):
    assert_trains_alike(*pair(build, "bf16", **TIGHT), awkward.case_of(build), "bf16")


@on_one_rank_and_two
@pytest.mark.parametrize("cpu_offload", [False, True])
def test_a_scaled_and_clipped_step_saves_and_loads(cpu_offload, tmp_path, _):
    case = CASES["clip"]
    plain, model = pair(case.build, "fp16", cpu_offload=cpu_offload, **TIGHT)
    assert {p.to_local().device.type for p in model.parameters()} == {"cpu" if cpu_offload else "cuda"}
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=8)
    scaler.scale(case.loss(model, batches(case.batch)[0])).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    assert optimizer.state
    fsdpkit.save(tmp_path / "run", model, optimizer)
    fsdpkit.load(tmp_path / "run", plain)
    assert_same_weights(plain, model, tolerance=0)


@pytest.mark.ranks(2)
def test_a_step_needs_less_memory_than_the_plain_model():
    def peak(prepare):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = prepare(torch.nn.Sequential(*(awkward.feed_forward(1024) for _ in range(32))))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.randn(8, 1024, device="cuda")).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_allocated() - before

    assert peak(recipes.transformer(precision="bf16").apply) < 0.65 * peak(lambda model: model.cuda())


@pytest.mark.ranks(1)
def test_lightning_16_mixed_validates_in_inference_mode_and_then_trains():
    import lightning.pytorch as pl

    from tests.integrations.test_lightning import classifier_class, loader

    model = classifier_class("lightning.pytorch")()
    trainer = pl.Trainer(
        devices=1,
        precision="16-mixed",
        strategy=recipes.auto(**TIGHT).strategy(),
        max_epochs=4,
        logger=False,
        enable_checkpointing=False,
    )
    before = trainer.validate(model, loader(8))[0]["loss"]
    trainer.fit(model, loader(8), loader(8))
    assert trainer.validate(model, loader(8))[0]["loss"] < before


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_accelerate(precision):
    from tests.integrations.test_accelerate import new_accelerator, run_epoch, script_objects

    accelerator = new_accelerator(mixed_precision=precision)
    prepared = accelerator.prepare(*script_objects())
    assert fsdpkit.describe(prepared[0]).device.type == "cuda"
    assert sum(run_epoch(accelerator, *prepared)) > sum(run_epoch(accelerator, *prepared))
