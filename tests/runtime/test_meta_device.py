"""A model built on the meta device starts as the plain one would, or from a file, or not at all."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.integrations.test_accelerate import new_accelerator, reference, run_epoch, script_objects
from tests.integrations.test_lightning import classifier_class, fit_both, my_half, sharded_trainer
from tests.models import CASES, StemAndPairs
from tests.parity import TIGHT, assert_same_on_all_ranks, assert_same_weights, assert_trains_alike, whole

pytestmark = pytest.mark.ranks(2)
RECIPE = recipes.auto(precision="fp32", **TIGHT)


def on_meta(build):
    with torch.device("meta"):
        return build()


def seeded(build):
    torch.manual_seed(0)
    return build()


def assert_drawn_alike(plain, model):
    """Constants are equal, and random weights agree in mean and spread as far as their number can tell."""
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    for (name, expected), actual in zip(plain.named_parameters(), map(whole, model.parameters()), strict=True):
        assert_same_on_all_ranks(actual.detach())
        assert torch.equal(actual == 0, expected == 0), name  # such as an embedding's padding row
        if expected.min() == expected.max():
            torch.testing.assert_close(actual, expected, msg=name)
        elif expected.numel() >= 32:
            noise = 6 / expected.numel() ** 0.5
            assert abs(actual.mean() - expected.mean()) < noise * expected.std(), name
            assert abs((actual.std() / expected.std()).log()) < noise, name


@pytest.mark.parametrize("name", [name for name in CASES if name != "clip"])
def test_initialised_as_the_plain_model(name):
    case = CASES[name]
    plain = seeded(case.build)
    torch.manual_seed(1 + dist.get_rank())
    model = RECIPE.apply(on_meta(case.build))
    assert_drawn_alike(plain, model)
    plain.load_state_dict(fsdpkit.full_state_dict(model))
    assert_trains_alike(plain, model, case, steps=1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 50)
        self.head.weight = self.embed.weight


class AppliesItsOwn(Tied):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.trunc_normal_(module.weight, std=0.3)


class ResetsItsChildren(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.empty(4, dtype=torch.int64), persistent=False)
        self.gain = nn.Parameter(torch.full((4,), 0.5, device="cpu"))
        self.reset_parameters()

    def reset_parameters(self):
        self.positions = torch.arange(4)
        self.hidden.weight.data.zero_()


class TiedToItsHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 64), nn.Linear(64, 50)
        self.embed.weight = self.head.weight


@pytest.mark.parametrize("build", [Tied, TiedToItsHead, AppliesItsOwn, ResetsItsChildren])
def test_a_models_own_initialisers(build):
    assert_drawn_alike(seeded(build), RECIPE.apply(on_meta(build)))


def with_bare_weight():
    model = Tied()
    model.gain = nn.Parameter(torch.ones(4))
    return model


def with_bare_buffer():
    model = Tied()
    model.register_buffer("positions", torch.arange(4), persistent=False)
    return model


def clip():
    return CASES["clip"].build()


def scaled_afterwards():
    model = Tied()
    nn.init.normal_(model.hidden.weight, std=0.001)
    return model


def draw_small(layer):
    nn.init.trunc_normal_(layer.weight, std=0.001)


class DrawsThroughAFunction(Tied):
    def __init__(self):
        super().__init__()
        draw_small(self.hidden)


def zeroed_through_data():
    model = Tied()
    model.hidden.bias.data.zero_()
    return model


def with_a_replaced_weight():
    model = Tied()
    model.hidden.weight = nn.Parameter(torch.zeros(64, 64))
    return model


def tied_by_position():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model[0].weight = model[1].weight
    return model


class ZeroesInConstructor(Tied):
    def __init__(self):
        super().__init__()
        self.hidden.weight.data.zero_()


class ResetsOneRow(nn.Linear):
    def reset_parameters(self):
        nn.init.ones_(self.weight[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (with_bare_weight, "`gain` is on the meta device, and no initialiser"),
        (clip, "`logit_scale` is on the meta device, and no initialiser"),
        (with_bare_buffer, "`positions` is on the meta device, and no initialiser"),
        (scaled_afterwards, "`hidden.weight` .* is lost"),
        (DrawsThroughAFunction, r"draw_small\(\) sets weights"),
        (zeroed_through_data, r"zeroed_through_data\(\) sets weights"),
        (with_a_replaced_weight, r"with_a_replaced_weight\(\) sets weights"),
        (tied_by_position, "which of the two layers made it"),
        (ZeroesInConstructor, "ZeroesInConstructor.__init__ sets weights"),
        (partial(ResetsOneRow, 2, 2, bias=False), "`weight` is on the meta device, and no initialiser"),
    ],
)
def test_what_cannot_be_initialised_is_refused(build, message):
    with pytest.raises(FsdpkitError, match=message):
        RECIPE.apply(on_meta(build))


def test_a_file_gives_what_no_initialiser_can(tmp_path):
    fsdpkit.save(tmp_path, plain := seeded(with_bare_weight))
    fsdpkit.load(tmp_path, model := on_meta(with_bare_weight))
    with pytest.raises(FsdpkitError, match="no values to save"):
        fsdpkit.save(tmp_path, model)
    with torch.device("meta"), pytest.raises(FsdpkitError, match="after that `with` block"):
        RECIPE.apply(model)
    assert_same_weights(plain, RECIPE.apply(model), tolerance=0)


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize(
    "name", ["llama", "bert_huge_vocabulary", "resnet", pytest.param("t5", marks=pytest.mark.ranks(3))]
)
def test_loading_a_pretrained_folder_of_several_files(name, load_first, tmp_path):
    plain, model = seeded(CASES[name].build), on_meta(CASES[name].build)
    plain.save_pretrained(tmp_path, max_shard_size="10KB")
    dist.barrier()
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    steps = [lambda: fsdpkit.load(tmp_path, model), lambda: RECIPE.apply(model)]
    for step in steps if load_first else steps[::-1]:
        step()
    assert_same_weights(plain, model, tolerance=0)
    assert_trains_alike(plain, model, CASES[name], steps=1)


def test_to_empty_after_the_recipe_wipes_nothing():
    model = RECIPE.apply(on_meta(CASES["llama"].build)).to_empty(device="cpu")
    assert_drawn_alike(seeded(CASES["llama"].build), model)


def test_a_base_models_file_and_a_new_head(tmp_path):
    plain, model = seeded(CASES["vit"].build), on_meta(CASES["vit"].build)
    fsdpkit.export(plain.vit, tmp_path)
    with pytest.raises(FsdpkitError, match="`classifier.weight` is absent there .* strict=False"):
        fsdpkit.load(tmp_path, model)
    with pytest.raises(FsdpkitError, match="for another model"):
        fsdpkit.load(tmp_path, on_meta(StemAndPairs), strict=False)
    fsdpkit.load(tmp_path, model, strict=False)
    assert "Initialised from the meta device: classifier.weight" in str(fsdpkit.describe(RECIPE.apply(model)))
    assert_same_weights(plain.vit, model.vit, tolerance=0)
    assert_drawn_alike(plain, model)


def test_lora_on_a_bf16_base_that_is_read_shard_by_shard(tmp_path):
    import peft

    def with_lora(base):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(base, config)

    base, empty = seeded(CASES["llama"].build).bfloat16(), on_meta(CASES["llama"].build).bfloat16()
    fsdpkit.export(base, tmp_path)
    fsdpkit.load(tmp_path, empty)
    plain, model = with_lora(base), recipes.auto(precision="bf16", **TIGHT).apply(with_lora(empty))
    for name, value in fsdpkit.full_state_dict(model).items():
        if "lora_A" in name:
            assert 0.1 < value.std() < 0.2
        else:
            assert torch.equal(value, plain.state_dict()[name]), name
    plain.float().load_state_dict(fsdpkit.full_state_dict(model))
    assert_trains_alike(plain, model, CASES["llama"], "bf16")


def test_lightning_resumes_into_a_model_on_the_meta_device(tmp_path):
    build = classifier_class("lightning.pytorch")
    trainer = sharded_trainer("lightning.pytorch", max_epochs=1)
    trainer.fit(build(), my_half())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer = sharded_trainer("lightning.pytorch")
    with trainer.init_module(empty_init=True):
        model = build()
    model.temperature = nn.Parameter(torch.tensor(0.0))
    trainer.fit(model, my_half(), ckpt_path=tmp_path / "last.ckpt")
    assert_same_weights(fit_both("lightning.pytorch", build)[0], model)


def test_accelerate_with_empty_weights(tmp_path):
    from accelerate import init_empty_weights

    fsdpkit.export(script_objects()[0], tmp_path)
    with init_empty_weights():
        model, *others = script_objects()
    with pytest.raises(FsdpkitError, match="lost the tie of `lm_head.weight`"):
        RECIPE.apply(model)
    model.tie_weights()
    others[0].param_groups[0]["params"] = list(model.parameters())
    fsdpkit.load(tmp_path, model)
    accelerator = new_accelerator()
    run_epoch(accelerator, *accelerator.prepare(model, *others))
    assert_same_weights(reference(), model)
