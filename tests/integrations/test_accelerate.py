"""`recipe.accelerator()` in an otherwise unchanged script, against a single process."""

import os
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.models import CASES
from tests.parity import TIGHT, assert_same_weights, counted_collectives

pytestmark = pytest.mark.ranks(2)


def new_accelerator(recipe=None, **options):
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return (recipe or recipes.transformer(**TIGHT)).accelerator(**options)


def script_objects(name="gpt2", batch_size=2, seed=0):
    tokens = torch.randint(3, 50, (16, 7), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    model = CASES[name].build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    return (
        model,
        optimizer,
        DataLoader(tokens, batch_size),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )


def run_epoch(accelerator, model, optimizer, loader, scheduler):
    losses = []
    for tokens in loader:
        with accelerator.accumulate(model):
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def reference(name="gpt2", batch_size=4, epochs=1):
    model, optimizer, loader, scheduler = script_objects(name, batch_size)
    for _ in range(epochs):
        for tokens in loader:
            model(input_ids=tokens, labels=tokens).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(2):  # Accelerate steps a scheduler once for each process
                scheduler.step()
    return model


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", ["gpt2", "bert_huge_vocabulary"])
def test_training_matches_a_single_process(name, accumulation):
    accelerator = new_accelerator(gradient_accumulation_steps=accumulation)
    prepared = accelerator.prepare(*script_objects(name))
    run_epoch(accelerator, *prepared)
    assert_same_weights(reference(name, 4 * accumulation), prepared[0])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 3, 2, 0)])
def test_objects_prepared_one_at_a_time(order):
    accelerator, objects = new_accelerator(), list(script_objects())
    for index in order:
        objects[index] = accelerator.prepare(objects[index])
    assert accelerator.prepare(objects[0]) is objects[0]
    run_epoch(accelerator, *objects)
    assert_same_weights(reference(), objects[0])


def test_accumulation_reduces_once_a_step():
    accelerator = new_accelerator(recipes.auto(), gradient_accumulation_steps=4)
    prepared = accelerator.prepare(*script_objects())
    with counted_collectives() as counts:
        run_epoch(accelerator, *prepared)
    assert counts["reduce_scatter"] == 1


@pytest.mark.parametrize(
    ("ours", "theirs", "dtype"),
    [(None, "bf16", torch.bfloat16), (None, "fp16", torch.float16), ("fp16", None, torch.float16)],
)
def test_mixed_precision(ours, theirs, dtype):
    accelerator = new_accelerator(recipes.auto(precision=ours), mixed_precision=theirs)
    model, *others = accelerator.prepare(*script_objects())
    seen = set()
    for module in (model.transformer.ln_f, model.transformer.h[0].mlp.c_fc):
        module.register_forward_pre_hook(lambda m, _: seen.add((type(m).__name__, m.weight.dtype)))
    first, second = run_epoch(accelerator, model, *others), run_epoch(accelerator, model, *others)
    assert sum(second) < sum(first)
    assert seen == {("LayerNorm", torch.float32), ("Conv1D", dtype)}
    assert (accelerator.scaler is not None) == (dtype == torch.float16)
    assert_same_weights(reference(epochs=2), model, tolerance=5e-3)


def test_evaluation_gathers_each_sample_once_and_generates():
    accelerator = new_accelerator()
    tokens = torch.randint(3, 50, (7, 5), generator=torch.Generator().manual_seed(0))
    plain = script_objects()[0].eval()
    model, loader = accelerator.prepare(script_objects()[0].eval(), DataLoader(tokens, 2))
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model(batch).logits) for batch in loader])
        torch.testing.assert_close(logits, plain(tokens).logits)
        with accelerator.autocast():
            assert torch.equal(model.lm_head.weight, plain.lm_head.weight)
    settings = {"max_new_tokens": 3, "pad_token_id": 0}
    assert torch.equal(accelerator.unwrap_model(model).generate(tokens, **settings), plain.generate(tokens, **settings))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_save_state_and_load_state(safe_serialization, tmp_path):
    accelerator = new_accelerator()
    prepared = accelerator.prepare(*script_objects())
    run_epoch(accelerator, *prepared)
    accelerator.save_state(tmp_path, safe_serialization=safe_serialization)

    accelerator = new_accelerator(recipes.auto())
    resumed = accelerator.prepare(*script_objects(seed=1))
    accelerator.load_state(tmp_path)
    run_epoch(accelerator, *resumed)
    assert_same_weights(reference(epochs=2), resumed[0])

    plain, optimizer, *_ = script_objects(seed=1)
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.bin"))
    assert all(optimizer.state[p]["exp_avg"].shape == p.shape for p in plain.parameters())
    if safe_serialization:
        safetensors.torch.load_model(plain, tmp_path / "model.safetensors")
    else:
        plain.load_state_dict(torch.load(tmp_path / "pytorch_model.bin"))
    assert_same_weights(plain, prepared[0], tolerance=0)


def test_a_save_state_that_fails_leaves_the_earlier_one(tmp_path):
    accelerator = new_accelerator()
    prepared = accelerator.prepare(*script_objects())
    assert accelerator.save_state(tmp_path) == tmp_path
    run_epoch(accelerator, *prepared)
    # By then the weights are written.
    with patch("torch.save", side_effect=OSError("No space left")), pytest.raises(OSError, match="No space"):
        accelerator.save_state(tmp_path)
    accelerator.wait_for_everyone()
    accelerator.load_state(tmp_path)
    assert_same_weights(script_objects()[0], prepared[0], tolerance=0)


def test_the_usual_ways_to_save_weights(tmp_path):
    accelerator = new_accelerator(mixed_precision="bf16")
    model, *others = accelerator.prepare(*script_objects())
    run_epoch(accelerator, model, *others)
    accelerator.end_training()
    unwrapped = accelerator.unwrap_model(model)
    saving = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
    unwrapped.save_pretrained(tmp_path / "given", state_dict=accelerator.get_state_dict(model), **saving)
    unwrapped.save_pretrained(tmp_path / "own", **saving)
    accelerator.save_model(model, tmp_path / "model")
    accelerator.save(unwrapped.state_dict(), tmp_path / "weights.pt")
    accelerator.wait_for_everyone()

    for folder in ("given", "own"):
        assert_same_weights(type(model).from_pretrained(tmp_path / folder), model, tolerance=0)
    first, second = script_objects(seed=1)[0], script_objects(seed=1)[0]
    safetensors.torch.load_model(first, tmp_path / "model" / "model.safetensors")
    second.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert_same_weights(first, model, tolerance=0)
    assert_same_weights(second, model, tolerance=0)


def test_settings_that_disagree():
    with pytest.raises(FsdpkitError, match="'bf16', but accelerator.mixed_precision='fp16'"):
        new_accelerator(recipes.auto(precision="bf16"), mixed_precision="fp16")
    with pytest.raises(FsdpkitError, match="Did you mean 'bf16'"):
        new_accelerator(mixed_precision="bfloat16")
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16"
    with pytest.raises(FsdpkitError, match="accelerate launch --mixed_precision fp16"):
        new_accelerator(recipes.auto(precision="bf16"))
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    with pytest.raises(FsdpkitError, match="shards the model itself"):
        new_accelerator()


def test_a_refusal_leaves_every_model_as_it_was():
    model = script_objects()[0]
    with pytest.raises(FsdpkitError, match="matches no module of Linear"):
        new_accelerator(recipes.auto(blocks="GPT2Block")).prepare(model, torch.nn.Linear(2, 2))
    with pytest.raises(FsdpkitError, match="No recipe"):
        fsdpkit.describe(model)
    dist.barrier()
