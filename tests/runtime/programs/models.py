"""The awkward things that models do. Each takes a batch of shape (N, 3, WIDTH)."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models import PreNorm, feed_forward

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
        self.mix, self.gate = (nn.Parameter(torch.randn(WIDTH, columns) / 3) for columns in (WIDTH, 4))

    def forward(self, x):
        output = x @ self.mix
        # Made after the output, so backward reaches it first.
        self.penalties = [(x @ self.gate).square().mean((1, 2), keepdim=True)]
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


class MomentumByAttribute(Stack):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, x):
        self.key.weight.data = self.key.weight.data * 0.999 + self.stem.weight.data * 0.001
        with torch.no_grad():
            self.key.bias.mul_(0.999).add_(self.stem.bias, alpha=0.001)
        return super().forward(x) + self.key(x)


class NormalisesItsHead(Stack):
    def forward(self, x):
        with torch.no_grad():
            self.head.weight.copy_(F.normalize(self.head.weight, dim=1))
            self.stem.weight[0, :2] = 0.25
        self.stem.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class KeepsReferences(Stack):
    """A list and a view from its constructor, and a detached weight from its first forward."""

    def __init__(self):
        super().__init__()
        self.listed, self.frozen = [self.stem.weight, self.norm.bias], None

    def forward(self, x):
        if self.frozen is None:
            self.frozen = [self.head.weight.detach(), self.blocks[0].inner[0].weight.detach()[:WIDTH].T]
        return super().forward(x) @ self.listed[0] + self.listed[1] + x @ self.frozen[0] @ self.frozen[1]


class HooksItselfOnce(Stack):
    is_hooked = False

    def forward(self, x):
        if not self.is_hooked and torch.is_grad_enabled():
            self.is_hooked = True
            for weight in (self.head.weight, self.norm.weight):
                if weight.requires_grad:
                    weight.register_hook(lambda gradient: 0.5 * gradient)
        return super().forward(x)


class ListOfParameters(Stack):
    def __init__(self):
        super().__init__()
        self.mixes = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 3 for _ in range(3))

    def forward(self, x):
        for mix in self.mixes[1:]:
            x = x @ mix
        return super().forward(x) * self.mixes[0][0]


class Vmapped(Stack):
    def forward(self, x):
        return self.head(torch.vmap(lambda row: self.blocks[1].inner(self.stem(row)))(x))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.float()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        gradient = gradient.float()
        return gradient @ weight.float().T, x.flatten(0, 1).T @ gradient.flatten(0, 1)


class OwnAutogradFunction(Stack):
    def forward(self, x):
        x = _Product.apply(self.body(x), self.head.weight).float()
        return _Product.apply(x, next(self.parameters()))


class AsksItsParameters(Stack):
    def forward(self, x):
        first = next(self.parameters())
        assert self.head.weight.is_leaf and isinstance(self.head.weight, nn.Parameter)
        return super().forward(x.to(first.device, first.dtype) + first.new_ones(WIDTH) * first[0].detach())


class PullsTowardsAnAnchor(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("anchor", self.head.weight.detach().clone() + 1e-3)

    def forward(self, x):
        return super().forward(x) + (1e3 * (self.head.weight - self.anchor)).sin().mean() / 100


class Binarised(nn.Linear):
    def forward(self, x):
        if not hasattr(self.weight, "real_valued"):
            self.weight.real_valued = self.weight.data.clone()
        self.weight.data = self.weight.real_valued.sign() / WIDTH
        return super().forward(x)


class MarksItsWeights(Stack):
    def __init__(self):
        super().__init__()
        self.head = Binarised(WIDTH, WIDTH)


class FewerRowsThanRanks(Stack):
    def __init__(self):
        super().__init__()
        self.gate, self.row = nn.Linear(WIDTH, 1), nn.Parameter(torch.randn(2, WIDTH))

    def forward(self, x):
        return super().forward(x) * self.gate(x).sigmoid() + self.row.sum(0)


class ShortensItsRows(Stack):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, WIDTH, max_norm=1.0)

    def forward(self, x):
        return super().forward(self.embed((x[..., 0].abs() * 1000).long() % 40))


class TiedThroughData(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1].inner[0].weight.data = self.blocks[0].inner[0].weight.data

    def _apply(self, *args, **kwargs):
        """A move to a GPU would part the two."""
        moved = super()._apply(*args, **kwargs)
        self.blocks[1].inner[0].weight.data = self.blocks[0].inner[0].weight.data
        return moved


class Attends(Stack):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, dropout=0, activation="gelu", batch_first=True)

    def forward(self, x):
        return super().forward(self.layer(x))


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
# Some of these change as they run, so only one forward over all ranks' batches is a reference for them.
MORE_MODELS = [
    MomentumByAttribute,
    NormalisesItsHead,
    KeepsReferences,
    HooksItselfOnce,
    ListOfParameters,
    Vmapped,
    OwnAutogradFunction,
    AsksItsParameters,
    PullsTowardsAnAnchor,
    MarksItsWeights,
    FewerRowsThanRanks,
    ShortensItsRows,
    TiedThroughData,
    Attends,
]
