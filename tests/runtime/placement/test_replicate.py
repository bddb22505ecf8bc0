"""`parallelism="replicate"` on real ranks: gradients leave in buckets while backward runs."""

import copy
import random
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fsdpkit
from fsdpkit import recipes
from fsdpkit.runtime.placement import buckets
from tests.parity import counted_collectives, pair
from tests.runtime.placement.test_split import assert_same_gradients

pytestmark = pytest.mark.ranks(2)


def small_buckets():
    return patch.object(buckets, "_BUCKET_BYTES", 128)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

    def forward(self, x, route, reentrant=()):
        for position, index in enumerate(route):
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=True) if position in reentrant else layer(x)).tanh()
        return x.sum()


def backward_both(plain, copies, routes, **options):
    inputs = [torch.full((1, 4), rank + 1.0, requires_grad=True) for rank in range(2)]
    (sum(plain(x, route, **options) for x, route in zip(inputs, routes, strict=True)) / 2).backward()
    copies(inputs[dist.get_rank()], routes[dist.get_rank()], **options).backward()


def test_averaging_begins_before_backward_ends():
    with small_buckets(), counted_collectives() as counts:
        plain, copies = pair(Stack, parallelism="replicate")
        seen = []
        copies.layers[0].weight.register_hook(lambda _: seen.append(counts["allreduce"]))
        backward_both(plain, copies, [range(6)] * 2)
    assert seen[0] >= 3
    assert_same_gradients(plain, copies)


@pytest.mark.parametrize("seed", range(6))
def test_ranks_may_take_any_routes_and_accumulate(seed):
    chance, routes = random.Random(seed), [range(6)] * 2
    with small_buckets():
        plain, copies = pair(Stack, parallelism="replicate")
        for _ in range(12):
            if chance.random() < 0.4:
                routes = [chance.choices(range(6), k=chance.randint(1, 8)) for _ in range(2)]
            if chance.random() < 0.3:
                with copies.no_sync():
                    backward_both(plain, copies, [[chance.randrange(6)], [5]])
            backward_both(plain, copies, routes)
            assert_same_gradients(plain, copies)
            if chance.random() < 0.7:
                plain.zero_grad(), copies.zero_grad()


@pytest.mark.parametrize("reentrant", [(0,), (0, 2, 3), range(7)])
def test_a_shared_layer_under_reentrant_checkpointing(reentrant):
    with small_buckets():
        plain, copies = pair(Stack, parallelism="replicate")
        for _ in range(3):
            backward_both(plain, copies, [[5, 0, 1, 2, 3, 4, 5]] * 2, reentrant=reentrant)
            assert_same_gradients(plain, copies)


def test_two_models_in_one_backward():
    with small_buckets():
        pairs = [pair(Stack, parallelism="replicate") for _ in range(2)]
        routes = [range(6), range(5)]

        def loss(side, rank):
            return pairs[1][side](pairs[0][side](torch.ones(4), range(6)).expand(4), routes[rank])

        ((loss(0, 0) + loss(0, 1)) / 2).backward()
        loss(1, dist.get_rank()).backward()
    for plain, copies in pairs:
        assert_same_gradients(plain, copies)


def test_a_backward_that_failed_leaves_nothing_behind():
    with small_buckets():
        plain, copies = pair(Stack, parallelism="replicate")
        with copies.layers[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            copies(torch.ones(4), range(6)).backward()
        copies.zero_grad()
        backward_both(plain, copies, [range(6)] * 2)
    assert_same_gradients(plain, copies)


def test_gradients_keep_their_weights_layout_and_graph():
    model = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
    recipes.auto(parallelism="replicate").apply(model)
    model(torch.ones(1, 2, 4, 4)).square().sum().backward()
    assert model.weight.grad.stride() == model.weight.stride() and not model.weight.is_contiguous()
    model.zero_grad()
    model(torch.ones(1, 2, 4, 4)).square().sum().backward(create_graph=True)
    assert model.weight.grad.grad_fn is not None


def test_cpu_ranks_replicate_a_small_model_that_has_an_example():
    model, example = Stack(), (torch.ones(4), [0])
    assert "replicated" in str(fsdpkit.describe(recipes.auto(example=example).apply(copy.deepcopy(model))))
    with patch("psutil.virtual_memory") as memory:
        memory.return_value.available = 1000 if dist.get_rank() else 2**40
        assert "sharded" in str(fsdpkit.describe(recipes.auto(example=example).apply(model)))
