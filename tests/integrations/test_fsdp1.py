"""The exported policies under stock FSDP1, Lightning's FSDPStrategy and Accelerate's plugin."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdpkit import recipes
from fsdpkit.structure.norms import find_norms
from tests.integrations.test_lightning import QUIET, classifier_class, my_half
from tests.models import CASES
from tests.parity import autocast, batches

pytestmark = pytest.mark.ranks(2)
CPU = torch.device("cpu")
NAMES = ["stem_and_pairs", "bert_huge_vocabulary", "gpt2", "llama", "t5", "vit", "resnet", "nn_transformer"]


def wrap(model, recipe):
    policies = {
        "auto_wrap_policy": recipe.auto_wrap_policy(model),
        "mixed_precision": recipe.mixed_precision(),
    }
    return FSDP(model, device_id=CPU, use_orig_params=True, **policies)


def watch_dtypes(model):
    """Sets that fill with the dtypes in which norms and Linear layers compute."""
    in_norms, in_linears = set(), set()
    for norm in find_norms(model).values():
        norm.register_forward_pre_hook(
            lambda m, _: in_norms.update([m.weight.dtype, *(b.dtype for b in m.buffers() if b.is_floating_point())])
        )
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda m, _: in_linears.add(m.weight.dtype))
    return in_norms, in_linears


@pytest.mark.parametrize("name", NAMES)
def test_fp32_gradients_match(name):
    case = CASES[name]
    torch.manual_seed(0)
    plain = case.build()
    model = wrap(copy.deepcopy(plain), recipes.auto(precision="fp32"))
    assert len(FSDP.fsdp_modules(model)) >= 4
    every = batches(case.batch)
    (sum(case.loss(plain, batch) for batch in every) / 2).backward()
    case.loss(model, every[dist.get_rank()]).backward()
    with FSDP.summon_full_params(model, with_grads=True):
        actual = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.testing.assert_close(actual, {name: p.grad for name, p in plain.named_parameters()}, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("precision", "dtype"), [(None, torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("name", NAMES)
def test_norms_stay_fp32(name, precision, dtype):
    case, model = CASES[name], CASES[name].build()
    in_norms, in_linears = watch_dtypes(model)
    model = wrap(model, recipes.auto(precision=precision))
    with autocast(precision or "bf16"):
        loss = case.loss(model, batches(case.batch)[dist.get_rank()])
    loss.backward()
    assert (in_norms, in_linears) == ({torch.float32}, {dtype})
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_keep_fp32():
    model = CASES["stem_and_pairs"].build()
    _, in_linears = watch_dtypes(model.head)
    wrap(model, recipes.auto(keep_fp32="head"))(torch.randn(2, 3, 8, 8))
    assert in_linears == {torch.float32}


def test_lightnings_fsdp_strategy():
    import lightning.pytorch as pl

    class OnCpu(pl.strategies.FSDPStrategy):
        """The Trainer refuses the stock class on a CPU, where it would also give FSDP no device."""

        def _setup_model(self, model):
            settings = {"mixed_precision": self.mixed_precision_config, "device_id": CPU}
            return FSDP(model, **settings, **self.kwargs)

    model, recipe = classifier_class("lightning.pytorch")(), recipes.transformer(precision="bf16")
    model.temperature = torch.nn.Parameter(torch.ones(1))  # FSDP1 takes no scalar
    in_norms, in_linears = watch_dtypes(model)
    strategy = OnCpu(auto_wrap_policy=recipe.auto_wrap_policy(model), mixed_precision=recipe.mixed_precision())
    trainer = pl.Trainer(
        devices=2,
        precision="bf16-mixed",
        strategy=strategy,
        max_epochs=1,
        enable_checkpointing=False,
        **QUIET,
    )
    with autocast("bf16"):  # the strategy's own is for CUDA
        trainer.fit(model, my_half())
    assert (in_norms, in_linears, trainer.global_step) == ({torch.float32}, {torch.bfloat16}, 4)


def test_accelerates_plugin_passes_the_policies_on():
    from accelerate import FullyShardedDataParallelPlugin

    model, recipe = CASES["llama"].build(), recipes.transformer(precision="bf16")
    in_norms, in_linears = watch_dtypes(model)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=1,
        auto_wrap_policy=recipe.auto_wrap_policy(model),
        mixed_precision_policy=recipe.mixed_precision(),
    )
    # An Accelerator drops the plugin on a CPU, so take its steps by hand.
    plugin.set_mixed_precision("bf16")
    plugin.set_auto_wrap_policy(model)
    model = FSDP(
        model,
        auto_wrap_policy=plugin.auto_wrap_policy,
        mixed_precision=plugin.mixed_precision_policy,
        device_id=CPU,
    )
    with autocast("bf16"):
        model(**CASES["llama"].batch()).loss.backward()
    assert (in_norms, in_linears) == ({torch.float32}, {torch.bfloat16})
