"""Whatever trains under autocast on one device trains under a recipe: the awkward things that models do."""

import random

import pytest
import torch
import torch.nn.functional as F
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

pytestmark = pytest.mark.ranks(2)
WIDTH = 8


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(PreNorm(WIDTH, feed_forward(WIDTH)) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)

    def body(self, x, order=(0, 1, 2, 3)):
        x = self.stem(x).float()
        for index in order:
            x = x + self.blocks[index](x)
        return x

    def forward(self, x):
        return self.head(self.norm(self.body(x)))


class TiedAcrossBlocks(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[3].inner[0].weight = self.blocks[0].inner[0].weight
        self.blocks[2] = self.blocks[1]
        self.head.weight = self.stem.weight


class Scalars(Stack):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.blocks[1].gate = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return super().forward(x) * self.scale.exp() + self.blocks[1].gate


class FrozenParts(Stack):
    def __init__(self):
        super().__init__()
        for part in (self.stem, self.blocks[0], self.blocks[2], self.blocks[3].inner[0].bias, self.norm):
            part.requires_grad_(False)


class Fp32Buffers(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(3, WIDTH))
        self.register_buffer("mask", torch.tensor([True, False, True]), persistent=False)

    def forward(self, x):
        assert self.table.dtype == torch.float32
        return self.head(self.body(x) + self.table)[:, self.mask]


class WeightsUsedFunctionally(Stack):
    def forward(self, x):
        x = F.layer_norm(self.body(x), (WIDTH,), self.norm.weight, self.norm.bias)
        return x @ self.stem.weight.T + self.blocks[0].inner[2].bias


class CalledTwiceOrNever(Stack):
    def forward(self, x):
        return self.head(self.body(x, order=(3, 0, 0, 3, 1)))


class ForwardCalledByHand(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = x + block.inner.forward(block.norm.forward(x))
        return x


class InPlaceOnOutputs(Stack):
    def forward(self, x):
        for block in self.blocks:
            out = block(x)  # a view, as a Linear gives for 3-D input
            out += x
            x = out
        return x


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, WIDTH))

    def forward(self, length):
        return self.table[:length]


class ReturnsAViewOfAWeight(Stack):
    def __init__(self):
        super().__init__()
        self.positions = Positions()

    def forward(self, x):
        positions = self.positions(3)
        return super().forward(x) * positions


class LossFromAHook(Stack):
    def forward(self, x):
        features = []
        with self.blocks[1].inner[0].register_forward_hook(lambda _m, _i, out: features.append(out)):
            super().forward(x)
        return features[0]


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gate = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.Parameter(torch.randn(WIDTH, 4))

    def forward(self, x):
        output = x @ self.mix
        self.penalties = [(x @ self.gate).square().mean()]  # made after the output, so backward reaches it first
        return output


class KeepsALossOnAModule(Stack):
    def __init__(self):
        super().__init__()
        self.routers = nn.ModuleList(nn.Sequential(Router()) for _ in range(2))

    def forward(self, x):
        x = self.routers[1](self.routers[0](self.body(x)))
        return self.head(x) + sum(router[0].penalties[0] for router in self.routers)


class HeadOutsideAutocast(Stack):
    def forward(self, x):
        x = self.body(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float())


class LargeEmbeddingWrittenInto(Stack):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2**17, WIDTH)
        self.mask_token = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        tokens = self.embed((x[..., 0].abs() * 1000).long())
        tokens[x[..., 1] > 0] = self.mask_token  # needs the lookup to give fp32, as under autocast
        return super().forward(tokens)


class WeightPenalty(Stack):
    def forward(self, x):
        assert next(self.parameters()).dtype == torch.float32
        return super().forward(x) + 1e-2 * sum(p.square().sum() for p in self.parameters())


class MaskedLinear(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


class EditsItsWeights(Stack):
    def __init__(self):
        super().__init__()
        self.head = MaskedLinear(WIDTH, WIDTH)
        self.table = nn.Parameter(torch.randn(3, WIDTH))
        self.scale = nn.Parameter(torch.tensor(9.0))

    def forward(self, x):
        self.scale.data = self.scale.data.clamp(max=2)
        with torch.no_grad():
            self.table.clamp_(-0.5, 0.5)
        return super().forward(x + self.table) * self.scale


class Reparametrised(Stack):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.stem)
        nn.utils.weight_norm(self.head)
        self.head.weight = self.head.weight.detach()  # or it could not be copied


class Recurrent(Stack):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH, num_layers=2, batch_first=True)

    def forward(self, x):
        return super().forward(self.rnn(x)[0])


class MovesItsBlocks(Stack):
    def forward(self, x):
        self.blocks.to(x.device)
        return super().forward(x)


class OwnCheckpointing(Stack):
    def _tail(self, x):
        return F.linear(self.blocks[3](x), self.head.weight)

    def forward(self, x):
        x = checkpoint(self.blocks[0], self.stem(x).float(), use_reentrant=True)
        x = checkpoint(self._tail, x.float(), use_reentrant=False)
        return checkpoint(self._tail, x.float(), use_reentrant=True)


class GradientPenalty(Stack):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]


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


MODELS = [
    TiedAcrossBlocks,
    Scalars,
    FrozenParts,
    Fp32Buffers,
    WeightsUsedFunctionally,
    CalledTwiceOrNever,
    ForwardCalledByHand,
    InPlaceOnOutputs,
    ReturnsAViewOfAWeight,
    LossFromAHook,
    KeepsALossOnAModule,
    HeadOutsideAutocast,
    LargeEmbeddingWrittenInto,
    WeightPenalty,
    EditsItsWeights,
    Reparametrised,
    Recurrent,
    MovesItsBlocks,
    OwnCheckpointing,
    GradientPenalty,
]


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


class MomentumTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Stack(), Stack().requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            before = self.teacher(x)
            for ours, theirs in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
                theirs.data = theirs.data * 0.5 + ours.data * 0.5
            target = self.teacher(x) + before
        return self.student(x) - target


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
