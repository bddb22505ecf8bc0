"""Pretrained distilgpt2 fine-tunes on 2 ranks, and its loss follows a single process."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from fsdpkit import recipes
from fsdpkit.demo.cpu_products import products_in_fp32
from tests.integrations.test_accelerate import new_accelerator
from tests.integrations.test_lightning import sharded_trainer
from tests.parity import autocast

pytestmark = [pytest.mark.ranks(2), pytest.mark.download]
NAME = "distilbert/distilgpt2"
STEPS = 6
# The largest difference in any step's loss. In bf16, the single process itself is up to 0.04 from its fp32 losses.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}


def pretrained():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)


@cache
def texts():
    """Three batches of two passages from Python's reference, twice over."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(NAME)(" ".join(topics["assignment"].split()[:400])).input_ids
    return torch.tensor(tokens[: STEPS * 24]).view(STEPS, 24).repeat(2, 1)


@cache
def single_process_losses(precision):
    model, losses = pretrained(), []
    optimizer = adamw(model)
    for tokens in texts().split(2):
        with autocast(precision):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_follows(losses, precision):
    mean = torch.stack(losses) / 2
    dist.all_reduce(mean)
    expected = single_process_losses(precision)
    print(f"{precision}: {mean.tolist()} against {expected.tolist()}, off by {(mean - expected).abs().max():.1e}")
    torch.testing.assert_close(mean, expected, atol=TOLERANCE[precision], rtol=0)
    assert mean[STEPS // 2 :].mean() < mean[: STEPS // 2].mean() - 0.3


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
@products_in_fp32()
def test_lightning(precision):
    import lightning.pytorch as pl

    losses = []

    class FineTuner(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = pretrained()

        def training_step(self, tokens, batch_idx):
            loss = self.model(input_ids=tokens, labels=tokens).loss
            losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            return adamw(self)

    trainer = sharded_trainer(
        "lightning.pytorch",
        recipes.transformer(precision=precision),
        max_epochs=1,
        use_distributed_sampler=False,
    )
    trainer.fit(FineTuner(), DataLoader(texts()[dist.get_rank() :: 2]))
    assert_follows(losses, precision)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
@products_in_fp32()
def test_accelerate(precision):
    accelerator, model, losses = new_accelerator(recipes.transformer(precision=precision)), pretrained(), []
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(texts()))
    for tokens in loader:
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    assert_follows(losses, precision)
