"""Experts, moving averages, several models, torch.compile and Fabric, against one process."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.integrations.test_accelerate import new_accelerator, script_objects
from tests.integrations.test_lightning import classifier_class, loader, my_half, sharded_trainer, single_trainer
from tests.models import CASES, Case, StemAndPairs, feed_forward
from tests.parity import (
    LAYOUTS,
    TIGHT,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    autocast,
    batches,
    counted_collectives,
    pair,
)

pytestmark = pytest.mark.ranks(2)
GPT2 = CASES["gpt2"]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 5)
        self.options = nn.ModuleList(feed_forward(8) for _ in range(5))
        self.shared = nn.Linear(8, 8)

    def forward(self, x, choices):
        scores, output = self.gate(x).softmax(-1), self.shared(x)
        for index in choices.unique().tolist():
            rows = (choices == index).nonzero().squeeze(1)
            output = output.index_add(0, rows, (self.options[index](x[rows]) * scores[rows, index, None]).to(output))
        return output


class Mixtures(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Mixture() for _ in range(depth))

    def forward(self, x, choices):
        for layer in self.layers:
            x = x + layer(x, choices)
        return x


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("depth", [1, 2])
def test_ranks_that_call_different_experts(depth, layout, precision):
    choices = iter([[0, 1, 1, 2], [3, 3, 3, 3], [1, 1, 1, 1], [0, 2, 2, 0]])  # no rank ever calls the last
    case = Case(
        lambda: Mixtures(depth),
        lambda: (torch.randn(4, 8), torch.tensor(next(choices))),
        lambda model, batch: model(*batch).square().mean(),
    )
    assert_trains_alike(*pair(case.build, precision, **LAYOUTS[layout]), case, precision)


def test_weights_loaded_in_bf16_train_as_their_fp32_values():
    plain, model = pair(lambda: GPT2.build().bfloat16(), "bf16", **TIGHT)
    assert_trains_alike(plain.float(), model, GPT2, "bf16")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "stem_and_pairs"])
def test_a_copy_trains_by_itself(name, layout):
    plain, model = pair(CASES[name].build, **LAYOUTS[layout])
    untouched, duplicate = copy.deepcopy(plain), copy.deepcopy(model)
    assert fsdpkit.describe(duplicate).units == fsdpkit.describe(model).units
    assert_trains_alike(plain, duplicate, CASES[name])
    assert_trains_alike(untouched, model, CASES[name])


def test_a_copy_of_a_part_and_of_a_prepared_model():
    plain, model = pair(StemAndPairs, activation_checkpointing=True, keep_fp32="layers.1.0")
    case = Case(None, lambda: torch.randn(2, 3, 16), lambda layers, x: layers[1][0](x).square().mean())
    assert_trains_alike(plain.layers, copy.deepcopy(model.layers), case)
    plain, model = script_objects()[0], new_accelerator(mixed_precision="bf16").prepare(script_objects()[0])
    assert_trains_alike(plain, copy.deepcopy(model), GPT2, "bf16")
    assert_same_weights(script_objects()[0], model, tolerance=0)


class ByHand(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def update_parameters(self, model):
        for average, weight in zip(self.module.parameters(), model.parameters(), strict=True):
            average.mul_(0.5).add_(weight, alpha=0.5)


def exponential(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))


@pytest.mark.parametrize("averaged", [ByHand, AveragedModel, exponential])
def test_a_moving_average_follows_and_resumes(averaged, tmp_path):
    models = pair(GPT2.build, **TIGHT)
    averages, batch = [averaged(model) for model in models], batches(GPT2.batch)[0]
    for _ in range(3):
        assert_trains_alike(*models, GPT2, steps=1)
        for average, model in zip(averages, models, strict=True):
            average.update_parameters(model)
        torch.testing.assert_close(*(GPT2.loss(average.module, batch) for average in averages))
    assert_same_weights(*averages)
    fsdpkit.save(tmp_path, models[1], ema=averages[1])
    fsdpkit.load(tmp_path, other := GPT2.build(), ema=(resumed := averaged(other)))
    assert_same_weights(averages[0], resumed)


def test_lightnings_weight_averaging(tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    package = "lightning.pytorch"
    build = classifier_class(package)
    with single_trainer(package, callbacks=[EMAWeightAveraging(decay=0.5)]) as trainer:
        trainer.fit(plain := build(), loader(8), loader(8))
    for epochs, resume in ((1, None), (2, tmp_path / "last.ckpt")):
        callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(tmp_path, save_last=True)]
        trainer = sharded_trainer(package, max_epochs=epochs, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(model := build(), my_half(), my_half(), ckpt_path=resume)
    assert_same_weights(plain, model)
    assert_same_weights(plain, build.load_from_checkpoint(tmp_path / "last.ckpt"))


def test_two_models_with_two_optimizers_train_and_resume(tmp_path):
    def build(seed, shard):
        torch.manual_seed(seed)
        models = [recipes.auto(**TIGHT).apply(feed_forward(8)) if shard else feed_forward(8) for _ in range(2)]
        return *models, *(torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3) for model in models)

    def train(generator, critic, for_generator, for_critic, real):
        fake = generator(real.flip(-1))
        for_critic.zero_grad()
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean().backward()
        for_critic.step()
        for_generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        for_generator.step()

    plain, run = build(0, shard=False), build(0, shard=True)
    for step in range(3):
        every = batches(lambda: torch.randn(4, 8), step)
        train(*plain, torch.cat(every))
        train(*run, every[dist.get_rank()])
        fsdpkit.save(tmp_path, run[0], run[2], critic=run[1], for_critic=run[3])
        run = build(1, shard=True)
        fsdpkit.load(tmp_path, run[0], run[2], critic=run[1], for_critic=run[3])
    assert_same_weights(plain[0], run[0])
    assert_same_weights(plain[1], run[1])


@pytest.mark.parametrize("how", ["wrapped before", "blocks before", "blocks after"])
def test_torch_compile(how):
    def compile_blocks(model):
        for attention, _ in model.layers:
            attention.compile(backend="aot_eager")
        return model

    torch.compiler.reset()
    torch.manual_seed(0)
    plain, recipe, case = StemAndPairs(), recipes.auto(**TIGHT), CASES["stem_and_pairs"]
    model = called = copy.deepcopy(plain)
    if how == "wrapped before":
        called = recipe.apply(torch.compile(model, backend="aot_eager"))
    else:
        compile_blocks(recipe.apply(model)) if how == "blocks after" else recipe.apply(compile_blocks(model))
    assert_trains_alike(plain, model, Case(None, case.batch, lambda m, b: case.loss(called if m is model else m, b)))


def new_fabric(package="lightning.fabric", ours=None, **options):
    fabric_class, recipe = importlib.import_module(package).Fabric, recipes.auto(precision=ours, **TIGHT)
    fabric = fabric_class(accelerator="cpu", devices=2, strategy=recipe.strategy(), **options)
    fabric.launch()
    return fabric


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric(package, tmp_path):
    plain, plain_optimizer, *_ = script_objects()
    for step in range(2):
        fabric = new_fabric(package)
        model, optimizer = fabric.setup(*script_objects(seed=step)[:2])
        if step:
            fabric.load(tmp_path / "last.ckpt", {"model": model, "optimizer": optimizer})
        for micro_step in (2 * step, 2 * step + 1):
            every = batches(GPT2.batch, micro_step)
            (sum(GPT2.loss(plain, batch) for batch in every) / 2).backward()
            with counted_collectives() as counts, fabric.no_backward_sync(model, enabled=micro_step % 2 == 0):
                fabric.backward(GPT2.loss(model, every[dist.get_rank()]))
            assert ("reduce_scatter" in counts) == (micro_step % 2 == 1)
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5), plain_optimizer.step(), plain_optimizer.zero_grad()
        fabric.clip_gradients(model, optimizer, max_norm=0.5), optimizer.step(), optimizer.zero_grad()
        fabric.save(tmp_path / "last.ckpt", {"model": model, "optimizer": optimizer})
    assert_same_weights(plain, model)

    model.mark_forward_method("generate")
    prompt, settings = every[0]["input_ids"], {"max_new_tokens": 2, "pad_token_id": 0}
    assert torch.equal(model.generate(prompt, **settings), plain.generate(prompt, **settings))
    fsdpkit.save(tmp_path / "run", model, optimizer)
    fsdpkit.load(tmp_path / "run", *(resumed := script_objects(seed=1)[:2]))
    assert_same_weights(plain, resumed[0])


@pytest.mark.parametrize(("ours", "theirs"), [(None, "bf16-mixed"), ("bf16", None)])
def test_fabrics_precision(ours, theirs):
    fabric = new_fabric(ours=ours, precision=theirs)
    plain, model, batch = script_objects()[0], fabric.setup(script_objects()[0]), batches(GPT2.batch)[0]
    assert fsdpkit.describe(model.module).precision == "bf16"
    fabric.backward(GPT2.loss(model, batch))
    with autocast("bf16"):
        loss = GPT2.loss(plain, batch)
    loss.backward()
    assert_same_gradients(plain, model.module, "bf16")
    with pytest.raises(FsdpkitError, match=r"'fp16', but Fabric\(precision='bf16-mixed'\)"):
        new_fabric(ours="fp16", precision="bf16-mixed")


def test_fabric_saves_a_state_dict_that_the_script_took(tmp_path):
    fabric, plain = new_fabric(), nn.Linear(4, 4)
    model = fabric.setup(copy.deepcopy(plain))
    fabric.save(path := fabric.broadcast(tmp_path / "weights.pt"), model.state_dict())
    plain.load_state_dict(torch.load(path))
    assert_same_weights(plain, model, tolerance=0)
