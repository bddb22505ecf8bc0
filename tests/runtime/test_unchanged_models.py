"""Whatever trains under autocast on one device trains under a recipe: the awkward things that models do."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fsdpkit
from tests.models import Case, PreNorm, feed_forward
from tests.parity import (
    LAYOUTS,
    TIGHT,
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    batches,
    pair,
)
from tests.runtime.programs.models import MODELS, WIDTH, FrozenParts, MomentumTeacher, Stack

pytestmark = pytest.mark.ranks(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(PreNorm(WIDTH, feed_forward(WIDTH)) for _ in range(3))
        self.shared = nn.Linear(WIDTH, 8 * WIDTH * 4)

    def forward(self, x, expert):
        return self.shared(x)[..., :WIDTH] + self.experts[expert](x)


class RanksUseDifferentExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Experts(), Experts()])

    def forward(self, x):
        expert = int(x[0, 0, 0].item() > 0)
        for block in self.blocks:
            x = block(x, expert)
        return x


def draw():
    return torch.randn(4, 3, WIDTH)


def case_of(build, loss=lambda model, x: model(x).float().square().mean()):
    return Case(build, draw, loss)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", ["default", "tight"])
@pytest.mark.parametrize("build", MODELS)
def test_model_trains_unchanged(build, layout, precision):
    assert_trains_alike(*pair(build, precision, **LAYOUTS[layout]), case_of(build), precision)


@pytest.mark.parametrize("layout", ["default", "tight"])
def test_ranks_that_use_different_weights_of_a_unit(layout):
    signs = [1, -1] * 2

    def draw_signed():
        return signs.pop() * draw().abs()

    case = Case(RanksUseDifferentExperts, draw_signed, case_of(None).loss)
    plain, model = pair(case.build, **LAYOUTS[layout])
    assert_trains_alike(plain, model, case)


def children_directly(model, x):
    return model.head(model.norm(model.blocks[1](model.blocks[0](model.stem(x))))).square().mean()


def own_method(model, x):
    return model.body(x).square().mean()


def two_forwards(model, x):
    with torch.no_grad():
        target = model(x + 1)
    return (model(x) - model(-x) - target).square().mean()


def weights_in_the_script(model, x):
    with fsdpkit.computing(model):
        return (model.body(x) @ model.head.weight.T * model.norm.weight).square().mean()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", [children_directly, own_method, two_forwards, weights_in_the_script])
def test_training_step_trains_unchanged(loss, layout):
    assert_trains_alike(*pair(Stack, **LAYOUTS[layout]), case_of(Stack, loss))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_backwards_through_one_graph_and_one_for_chosen_weights(layout):
    models = pair(Stack, **LAYOUTS[layout])
    for model in models:
        output = model(batches(draw)[0])
        output.mean().backward(retain_graph=True)
        output.square().mean().backward(inputs=list(model.blocks[1].parameters()))
    assert_same_gradients(*models)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_unfreezing_later(precision):
    plain, model = pair(FrozenParts, precision, **TIGHT)
    plain.requires_grad_(False).head.requires_grad_(True)
    model.requires_grad_(False).head.requires_grad_(True)
    assert_trains_alike(plain, model, case_of(Stack), precision, steps=1)
    assert_trains_alike(plain.requires_grad_(True), model.requires_grad_(True), case_of(Stack), precision)


@pytest.mark.parametrize("layout", ["default", "tight"])
def test_a_moving_average_updated_in_forward(layout):
    models = pair(MomentumTeacher, **LAYOUTS[layout])
    for model in models:
        model(batches(draw)[0]).square().mean().backward()
    assert_same_gradients(*models)
    assert_same_weights(*models)


def test_training_goes_on_after_an_error_in_forward_or_backward():
    plain, model = pair(Stack, **TIGHT)

    def fail(*_):
        raise KeyError

    for register in (model.blocks[2].register_forward_hook, model.blocks[2].register_full_backward_hook):
        with register(fail), pytest.raises(KeyError):
            model(draw()).sum().backward()
        model.zero_grad()
        assert_trains_alike(plain, model, case_of(Stack))


def test_torch_compile():
    plain, model = pair(Stack, **TIGHT)
    compiled = torch.compile(model, backend="aot_eager")
    assert_trains_alike(plain, model, case_of(Stack, lambda m, x: (compiled if m is model else m)(x).square().mean()))


class RandomGraph(Stack):
    """Blocks wired at random: reused, skipped, read by hand, checkpointed, frozen, and left dangling."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        for block in random.Random(seed).sample(list(self.blocks), seed % 3):
            block.requires_grad_(False)

    def forward(self, x):
        choose = random.Random(self.seed).choice
        values = [self.stem(x)]
        for _ in range(8):
            block, a, b = choose(self.blocks), choose(values), choose(values)
            values.append(
                choose(
                    [
                        lambda block, a: block(a),
                        lambda block, a: block.inner(a),
                        lambda block, a: a @ block.inner[0].weight[:WIDTH],
                        lambda block, a: checkpoint(block, a, use_reentrant=False),
                        lambda block, a: checkpoint(block, a, use_reentrant=True),
                        lambda block, a: torch.no_grad()(block)(a),
                    ]
                )(block, a)
                + b
            )
        return values[-1] + choose(values)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_under_random_budgets(seed):
    choose = random.Random(seed).choice
    options = {"unit_bytes": choose([0, 2500, 5000]), "idle_bytes": choose([0, 1200, 2500])}
    case = case_of(None, lambda model, x: model(x).tanh().mean())
    plain, model = pair(lambda: RandomGraph(seed), **options)
    assert_trains_alike(plain, model, case)
