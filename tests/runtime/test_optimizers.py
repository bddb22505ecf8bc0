"""Every optimizer gives one process's update, and resumes."""

import copy
import inspect
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.parity import assert_same_weights, batches, counted_collectives, pair, whole

pytestmark = pytest.mark.ranks(3)
# SparseAdam needs sparse gradients, which are refused.
OF_TORCH = [
    name
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
]


def network(width=8):
    layers = [nn.Linear(width, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, width), nn.Tanh(), nn.Linear(width, 1)]
    return nn.Sequential(*layers)


def train(model, optimizer, steps, is_parallel=True, width=8, ranks=3):
    for step in steps:
        every = batches(lambda: torch.randn(4, width), step)[:ranks]
        x = every[dist.get_rank()] if is_parallel else torch.cat(every)

        @torch.enable_grad()
        def closure(x=x):
            optimizer.zero_grad()
            (loss := (model(x) - x.sum(1, keepdim=True).sin()).square().mean()).backward()
            return loss

        optimizer.step(closure)


def build(name, model, **options):
    if name == "transformers.Adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(model.parameters(), lr=0.01, relative_step=False, beta1=0.5)
    if name == "LBFGS":
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    weights = [weight for weight in model.parameters() if weight.ndim == 2 or name != "Muon"]
    return getattr(torch.optim, name)(weights, lr=1 if name == "Adadelta" else 0.01, **options)


@pytest.mark.parametrize("parallelism", ["shard", "replicate"])
@pytest.mark.parametrize("name", [*OF_TORCH, "transformers.Adafactor"])
def test_an_optimizer_follows_one_process_across_a_resume(name, parallelism, tmp_path):
    plain, model = pair(network, parallelism=parallelism)
    start = copy.deepcopy(plain)
    train(plain, build(name, plain), range(3), is_parallel=False)
    train(model, optimizer := build(name, model), range(2))
    fsdpkit.save(tmp_path, model, optimizer)
    model = recipes.auto(parallelism=parallelism).apply(network())
    fsdpkit.load(tmp_path, model, optimizer := build(name, model))
    train(model, optimizer, [2])
    # Muon orthogonalises in bf16, where the last digit of a gradient can decide a rounding.
    assert_same_weights(plain, model, tolerance=2e-4 if name == "Muon" else 1e-5)
    assert (plain[0].weight - start[0].weight).abs().max() > 1e-4


def test_muon_gives_the_very_same_update_for_the_same_gradients():
    models = pair(network)
    for model in models:
        for index, weight in enumerate(model.parameters()):
            weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(index))
        build("Muon", model).step()
    assert_same_weights(*models, tolerance=0)


@pytest.mark.parametrize("name", ["Adafactor", "Rprop", "ASGD", "Adamax"])
def test_the_foreach_forms(name):
    models = pair(network)
    for model, is_parallel in zip(models, (False, True), strict=True):
        train(model, build(name, model, foreach=True), range(3), is_parallel)
    assert_same_weights(*models)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_adamw_clipping_and_scaling_stay_on_the_shards(options):
    _, model = pair(network)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(2, 8)).sum()).backward()
    with counted_collectives() as counts:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
    assert counts == {"allreduce": 1, "allgather": 1}  # whether anything overflowed, and the norms
    assert optimizer.state[model[0].weight]["exp_avg"].to_local().shape == (4, 8)


def test_bitsandbytes_8_bit_adamw():
    import bitsandbytes

    models = pair(lambda: network(512))
    for model in models:
        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), lr=0.01)
        for step in range(2):
            for weight in model.parameters():
                weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
            optimizer.step()
        assert optimizer.state[model[0].weight]["state1"].dtype == torch.uint8
    assert_same_weights(*models, tolerance=1e-6)


def test_zero_redundancy_optimizer_is_refused():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(FsdpkitError, match="Use the optimizer inside it"):
        ZeroRedundancyOptimizer(pair(network)[1].parameters(), torch.optim.SGD, lr=0.1).step()


def test_an_optimizer_that_needs_the_memory_of_a_weight_is_refused():
    class Native(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data_ptr()

    _, model = pair(network)
    with pytest.raises(FsdpkitError, match="Native hands the memory .* Use torch.optim.AdamW"):
        Native(model.parameters(), {}).step()
    model(torch.ones(8))


@pytest.mark.ranks(2)
def test_torchaos_8_bit_adamw_trains_and_resumes(tmp_path):
    from torchao.optim import AdamW8bit

    def new_run(parallelism, resume=False):
        model = pair(lambda: nn.Sequential(nn.Linear(128, 64, bias=False)), parallelism=parallelism)[1]
        optimizer = AdamW8bit(model.parameters(), lr=0.01)
        if resume:
            fsdpkit.load(tmp_path, model, optimizer)
        return model, optimizer

    def steps(run, numbers, is_parallel=True):
        train(*run, numbers, is_parallel, width=128, ranks=2)
        moment = next(iter(run[1].state.values()))["exp_avg"]
        assert type(moment.to_local() if hasattr(moment, "to_local") else moment).__name__ == "OptimState8bit"
        return whole(run[0][0].weight)

    # Its step is still traced as one graph. Generating code for that would take half a minute.
    compile_step = torch.compile
    with patch("torch.compile", lambda step, **options: compile_step(step, backend="aot_eager", **options)):
        plain = pair(lambda: nn.Sequential(nn.Linear(128, 64, bias=False)))[0]
        expected = steps((plain, AdamW8bit(plain.parameters(), lr=0.01)), range(3), is_parallel=False)
        steps(run := new_run("shard"), range(2))
        fsdpkit.save(tmp_path, *run)
        uninterrupted = steps(run, [2])
        assert (uninterrupted - expected).abs().mean() < 1e-6
        assert torch.equal(steps(new_run("shard", resume=True), [2]), uninterrupted)
        assert (steps(new_run("replicate", resume=True), [2]) - expected).abs().mean() < 1e-4
