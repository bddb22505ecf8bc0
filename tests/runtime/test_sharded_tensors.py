"""Sharded weights are DTensors to other libraries, and leave other DTensors alone."""

import copy
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fsdpkit
from fsdpkit import recipes
from fsdpkit.runtime.distributed import barrier
from tests.models import CASES
from tests.parity import assert_same_gradients, assert_same_weights, autocast, batches, pair, whole

two_ranks = pytest.mark.ranks(2)

STOCK_DTENSORS = """
import inspect, torch
from torch.distributed.tensor import DTensor
from fsdpkit import recipes

def state():
    members = {name: inspect.getattr_static(DTensor, name) for name in dir(DTensor)}
    return members, dict(DTensor._op_dispatcher._custom_op_handlers), torch.load

before = state()
for parallelism in ("shard", "replicate"):
    model = recipes.auto(parallelism=parallelism).apply(torch.nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    torch.optim.AdamW(model.parameters(), foreach=True).step()
assert state() == before
"""


def test_a_recipe_changes_nothing_for_other_dtensors():
    subprocess.run([sys.executable, "-c", STOCK_DTENSORS], check=True, capture_output=True)


@two_ranks
def test_weights_pass_for_dtensors(tmp_path):
    plain, model = pair(lambda: nn.Linear(4, 5))
    weight = model.weight
    assert isinstance(weight, DTensor) and isinstance(weight, nn.Parameter) and weight.placements == (Shard(0),)
    assert torch.equal(weight.to_local(), plain.weight.chunk(2)[dist.get_rank()])
    assert torch.equal(weight.redistribute(placements=[Replicate()]).to_local(), plain.weight)
    theirs = distribute_tensor(torch.ones(5, 4), weight.device_mesh, [Shard(0)])
    weight.data.add_(theirs), theirs.mul_(weight.data)
    assert type(theirs) is DTensor and torch.equal(theirs.full_tensor(), plain.weight + 1)

    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    other = recipes.auto().apply(nn.Linear(4, 5))
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_same_weights(model, other, tolerance=0)


@two_ranks
@pytest.mark.parametrize("way", ["full_tensor", "redistribute", "to_local"])
def test_a_gradient_through_dtensors_methods_is_averaged(way):
    plain, model = pair(lambda: nn.Linear(4, 5, bias=False))
    every, weight = batches(lambda: torch.randn(4)), model.weight
    if way == "to_local":
        plain.weight.square().sum().backward(), weight.to_local().square().sum().backward()
    else:
        values = (
            weight.full_tensor() if way == "full_tensor" else weight.redistribute(placements=[Replicate()]).to_local()
        )
        (values @ every[dist.get_rank()]).square().sum().backward()
        (sum((plain.weight @ x).square().sum() for x in every) / 2).backward()
    assert_same_gradients(plain, model)


@two_ranks
def test_gradients_of_a_backward_with_a_graph_can_be_differentiated():
    plain, model = pair(lambda: nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 2)))
    every = batches(lambda: torch.randn(3, 4))
    for each, x in ((plain, torch.cat(every)), (model, every[dist.get_rank()])):
        each(x).tanh().mean().backward(create_graph=True)
        penalty = sum(weight.grad.square().sum() for weight in each.parameters())
        each.zero_grad()
        penalty.backward()
    assert_same_gradients(plain, model)


class Marked(nn.Parameter):
    pass


@two_ranks
def test_a_weight_stays_the_same_object_with_its_marks_and_gradient():
    model = nn.Linear(4, 4)
    model.bias = Marked(torch.zeros(4))
    weight, model.weight.no_decay = model.weight, True
    model(torch.full((4,), float(dist.get_rank()))).sum().backward()
    recipes.auto().apply(model)
    assert model.weight is weight and weight.no_decay and isinstance(model.bias, Marked)
    assert whole(weight.grad).eq(0.5).all()


@two_ranks
@pytest.mark.parametrize("parallelism", ["shard", "replicate"])
def test_a_model_loaded_in_bf16_keeps_a_bf16_residual_stream(parallelism):
    dtypes = {}
    for loaded in (torch.float32, torch.bfloat16):
        _, model = pair(lambda loaded=loaded: CASES["llama"].build().to(loaded), "bf16", parallelism=parallelism)
        model.model.norm.register_forward_pre_hook(
            lambda _, args, loaded=loaded: dtypes.update({loaded: args[0].dtype})
        )
        model(**batches(CASES["llama"].batch)[0]).loss.backward()
        assert model.model.embed_tokens.weight.grad.dtype == torch.float32
    assert dtypes == {torch.float32: torch.float32, torch.bfloat16: torch.bfloat16}


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)

    def forward(self, x, looks=False):
        if looks:
            self.seen = self.gate.weight.norm()
        with torch.autocast("cpu", enabled=looks):
            return self.gate(x)


@two_ranks
def test_a_16_bit_weight_has_all_its_digits_outside_autocast():
    plain, model = pair(Routed, "bf16")
    assert fsdpkit.describe(model).units[0].gathered == torch.bfloat16
    with autocast("bf16"):
        assert torch.equal(model(torch.ones(4)), plain(torch.ones(4)))


@two_ranks
def test_one_rank_alone_may_compute_with_a_16_bit_weight():
    plain, model = pair(Routed, "bf16")
    with patch.object(barrier, "PATIENCE_SECONDS", 0.2):
        for _ in range(2):
            model(torch.ones(4), looks=dist.get_rank() == 0).float().sum().backward()
    assert whole(model.gate.bias.grad).eq(2).all()
    assert dist.get_rank() or model.seen.item() == pytest.approx(plain.gate.weight.norm().item(), rel=0.01)


@two_ranks
def test_one_rank_alone_may_look_at_a_replicas_gradients():
    _, model = pair(lambda: nn.Linear(4, 4), parallelism="replicate")
    with patch.object(barrier, "PATIENCE_SECONDS", 0.2), model.no_sync():
        (model(torch.ones(4)).sum() * (1 + dist.get_rank())).backward()
        assert dist.get_rank() or model.bias.grad.eq(1).all()
    model(torch.ones(4)).sum().backward()
    assert model.bias.grad.eq(2.5).all()


@two_ranks
def test_weights_that_were_pointed_at_a_flat_buffer_follow_it():
    models = pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    for model in models:
        nn.utils.vector_to_parameters(flat := torch.linspace(0, 1, 28), model.parameters())
        for _ in range(2):
            model(torch.ones(4))[0].backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            flat *= 0.5
        del flat
    assert_same_weights(*models)


@two_ranks
def test_plain_memory_that_is_tied_to_a_weight_follows_it():
    seen = []
    for model in pair(lambda: nn.Linear(4, 4)):
        nn.utils.vector_to_parameters(flat := torch.linspace(0, 1, 4), [model.bias])
        (other := nn.Parameter(torch.zeros(4, 4))).data = model.weight.data
        model(torch.ones(4)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.weight.data.mul_(0.5)
        seen.append((flat, other.detach()))
    torch.testing.assert_close(*seen)


@two_ranks
def test_safetensors_writes_whole_tensors(tmp_path):
    from safetensors.torch import load_file, save_file

    plain, model = pair(lambda: nn.Linear(4, 5))
    save_file(model.state_dict(), file := tmp_path / f"{dist.get_rank()}.safetensors")
    torch.testing.assert_close(load_file(file), dict(plain.state_dict()))


@two_ranks
def test_a_tensor_made_like_a_weight_can_hold_one_ranks_own_sums():
    sums = torch.zeros_like(pair(lambda: nn.Linear(4, 4))[1].weight)
    sums[0] += 1 + dist.get_rank()
    dist.all_reduce(sums)
    assert sums.sum(1).tolist() == [12, 0, 0, 0]


@two_ranks
@pytest.mark.parametrize("parallelism", ["shard", "replicate"])
def test_a_shallow_copy_of_a_module_runs_itself(parallelism):
    _, model = pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), parallelism=parallelism)
    (other := copy.copy(model[1])).eps = 1e6
    x = torch.arange(4.0)
    assert other(x).abs().max() < 0.01 < model[1](x).abs().max()


@two_ranks
@pytest.mark.parametrize("parallelism", ["shard", "replicate"])
def test_a_weight_that_is_used_before_any_pass_gets_the_mean_gradient(parallelism):
    _, model = pair(lambda: nn.Linear(4, 4).requires_grad_(False), parallelism=parallelism)
    (model.weight.requires_grad_() * dist.get_rank()).sum().backward()
    assert whole(model.weight.grad).eq(0.5).all()


@two_ranks
@pytest.mark.parametrize("parallelism", ["shard", "replicate"])
def test_a_model_that_is_compiled_after_the_recipe(parallelism):
    torch.compiler.reset()
    plain, model = pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), parallelism=parallelism)
    for each in (plain, torch.compile(model, backend="aot_eager")):
        each(torch.ones(4)).sum().backward()
    torch.testing.assert_close(*([whole(weight.grad) for weight in each.parameters()] for each in (plain, model)))


@two_ranks
def test_a_clone_of_a_weight_may_change_its_shape_in_place():
    plain, model = pair(lambda: nn.Linear(4, 5))
    (clone := model.weight.detach().clone()).t_()
    assert type(clone) is torch.Tensor and torch.equal(clone, plain.weight.T)
