"""Bad input gets an error that names the remedy, and leaves the model as it was."""

import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.models import StemAndPairs
from tests.parity import pair


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "bf16"}, "no option 'precison'. Did you mean 'precision'"),
        ({"precision": "bf61"}, "Did you mean 'bf16'"),
        ({"precision": "16-mixed"}, "Did you mean 'fp16'"),
        ({"precision": torch.bfloat16}, "Did you mean 'bf16'"),
        ({"parallelism": "sharded"}, "Did you mean 'shard'"),
        ({"cpu_offload": "no"}, "True, False or None"),
        ({"unit_bytes": "64MB"}, "number of bytes"),
        ({"shard_ranks": 0}, "number of ranks"),
        ({"blocks": nn.Linear(2, 2)}, "classes and paths"),
        ({"parallelism": "split", "cpu_offload": True}, "cpu_offload= is for parallelism='shard'"),
        ({"parallelism": "shard", "placement": {"head": 1}}, "placement= is for parallelism='split'"),
        ({"micro_batches": 4}, "micro_batches= is for parallelism='split'"),
        ({"placement": {"head": -1}}, "Give its number"),
        ({"placement": {"head": "cpu"}}, "Give its number"),
        ({"placement": ["head"]}, "Give a dict"),
        ({"placement": {"head": 2}, "stages": 2}, "names GPU 2, but stages=2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(FsdpkitError, match=message):
        recipes.transformer(**options)


def test_a_recipe_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipes.convnet().precision = "bf16"


def with_child(child):
    model = StemAndPairs()
    model.extra = child
    return model


def with_alias(kind):
    layer = nn.Linear(2, 2)
    layer.alias = kind(layer.weight.detach().T)
    return with_child(layer)


def with_table_on_meta():
    layer = nn.Linear(2, 2)
    layer.table = torch.ones(2, device="meta")
    return layer


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (StemAndPairs, {"blocks": "PreNrom"}, "blocks='PreNrom' matches no module .* Did you mean 'PreNorm'"),
        (StemAndPairs, {"blocks": ["layers.*", "layer.1"]}, "Did you mean 'layers.1'"),
        (StemAndPairs, {"keep_fp32": nn.Conv3d}, "keep_fp32='Conv3d' .* Did you mean 'Conv2d'"),
        (lambda: nn.Linear(2, 2), {"activation_checkpointing": True}, "no repeated parts"),
        (lambda: nn.DataParallel(StemAndPairs()), {}, "already wrapped by DataParallel"),
        (lambda: with_child(nn.LazyLinear(2)), {}, "`extra.weight` has no shape yet"),
        (lambda: with_child(with_table_on_meta()), {}, "`extra` keeps `table` on the meta device"),
        (lambda: with_child(nn.Embedding(2, 2, sparse=True)), {}, "`extra` has sparse gradients"),
        (lambda: with_alias(nn.Parameter), {}, "`extra.alias` shares its memory with `extra.weight`"),
        (lambda: with_alias(nn.Buffer), {"parallelism": "replicate"}, "`extra.alias` shares its memory"),
        (StemAndPairs, {"shard_ranks": 3}, "does not divide"),
        (nn.ReLU, {}, "no parameters"),
    ],
)
def test_a_refused_model_is_unchanged(build, options, message):
    model = build()
    before = [(set(vars(module)), [id(p) for p in module.parameters()]) for module in model.modules()]
    with pytest.raises(FsdpkitError, match=message):
        recipes.auto(**options).apply(model)
    assert [(set(vars(module)), [id(p) for p in module.parameters()]) for module in model.modules()] == before


def test_describing_a_plain_model():
    with pytest.raises(FsdpkitError, match="No recipe has been applied to StemAndPairs"):
        fsdpkit.describe(StemAndPairs())


@pytest.mark.ranks(2)
def test_a_model_that_is_wrapped_already():
    wrapped = {
        "already been applied": recipes.auto().apply(StemAndPairs()),
        "or to a part of it": with_child(recipes.auto().apply(nn.Linear(2, 2))),
        "by DistributedDataParallel": DistributedDataParallel(StemAndPairs()),
        "`extra` is already wrapped by fully_shard": with_child(fully_shard(nn.Linear(2, 2))),
    }
    for message, model in wrapped.items():
        for use in (recipes.auto().apply, recipes.auto().auto_wrap_policy):
            with pytest.raises(FsdpkitError, match=message):
                use(model)


@pytest.mark.ranks(2)
def test_ranks_with_different_models():
    with pytest.raises(FsdpkitError, match="rank 1 differs from rank 0"):
        recipes.auto().apply(StemAndPairs(depth=2 + dist.get_rank()))


@pytest.mark.ranks(2)
def test_what_would_silently_break_a_sharded_model():
    _, model = pair(StemAndPairs, "bf16")
    images = torch.randn(2, 3, 8, 8)
    with (
        pytest.raises(FsdpkitError, match="'bf16', but torch.autocast.* asks for fp16"),
        torch.autocast("cpu", torch.half),
    ):
        model(images)
    with pytest.raises(FsdpkitError, match="cannot be converted to torch.float16"):
        model.half()
    with pytest.raises(FsdpkitError, match="cannot be wrapped in DistributedDataParallel"):
        DistributedDataParallel(model)
    for part in (model, model.head):
        with pytest.raises(FsdpkitError, match="cannot be pickled"):
            pickle.dumps(part)
    with pytest.raises(FsdpkitError, match="would change the shape"):
        model.head.weight.data.t_()
    with pytest.raises(FsdpkitError, match="ranks do different things with the weights"):
        (model.head.weight if dist.get_rank() else model.stem[1].weight).std()


class Lazy(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(torch.ones(2))
        return super().forward(x) * self.gain


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x).tanh()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("parallelism", ["shard", "replicate"])
def test_what_a_forward_may_not_do_to_its_weights(parallelism):
    model = recipes.auto(parallelism=parallelism).apply(Lazy(2, 2))
    model(torch.ones(2)).sum().backward()
    with pytest.raises(FsdpkitError, match="`gain` was created while the model ran"):
        torch.optim.SGD(model.parameters()).step()
    blocks = nn.Sequential(Decaying(2, 2), Decaying(2, 2))
    recipes.auto(parallelism=parallelism, blocks=Decaying, activation_checkpointing=True).apply(blocks)
    with pytest.raises(FsdpkitError, match="`1.weight` is changed in forward, which activation checkpointing"):
        blocks(torch.ones(2)).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("precision", "edit"), [("fp32", "assign"), ("bf16", "in place"), ("bf16", "step")])
def test_a_weight_that_changes_between_forward_and_backward(precision, edit):
    _, model = pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), precision)
    weight, loss = model[1].weight, model(torch.ones(4)).square().sum()
    if edit == "assign":
        weight.data = 2 * weight.data
    elif edit == "in place":
        weight.data[0] += 1  # which is on one rank alone
    else:
        loss.backward(retain_graph=True)
        torch.optim.SGD([weight], lr=1).step()
    with pytest.raises(FsdpkitError, match="`1.weight` was changed between a forward"):
        loss.backward()


@pytest.mark.ranks(2)
def test_ranks_that_run_different_units_of_one_size():
    _, model = pair(StemAndPairs, unit_bytes=0)
    with pytest.raises(FsdpkitError, match="ranks ran different parts"):
        model.layers[dist.get_rank()][0](torch.randn(2, 3, 16)).sum().backward()
