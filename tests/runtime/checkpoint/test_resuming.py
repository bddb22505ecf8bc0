"""A run that is saved and resumed, on another number of ranks too, has the losses of one that never stopped."""

import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fsdpkit
from fsdpkit import recipes
from fsdpkit.cli.main import main
from fsdpkit.runtime.distributed.ranks import rank_and_count
from tests.integrations.test_accelerate import new_accelerator
from tests.integrations.test_lightning import QUIET
from tests.models import StemAndPairs, cross_entropy, feed_forward
from tests.parity import TIGHT, assert_same_weights, pair

RECIPE = recipes.auto(precision="fp32", **TIGHT)
BEFORE, AFTER = range(3), range(3, 6)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "checkpoint-format-1"


def new_model(steps):
    torch.manual_seed(steps.start)  # so that a resumed run starts from other weights
    return nn.SyncBatchNorm.convert_sync_batchnorm(StemAndPairs()) if dist.is_initialized() else StemAndPairs()


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)


def batch(step):
    """This rank's part of six samples."""
    (rank, ranks), generator = rank_and_count(), torch.Generator().manual_seed(step)
    images, labels = torch.randn(6, 3, 8, 8, generator=generator), torch.randint(5, (6,), generator=generator)
    return images[rank::ranks], labels[rank::ranks]


def plain_run(steps, folder, shard=True):
    model, losses = RECIPE.apply(new_model(steps)) if shard else new_model(steps), []
    optimizer, scheduler = optimizer_and_scheduler(model)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    if steps.start:
        assert fsdpkit.load(folder, model, optimizer, scheduler=scheduler, scaler=scaler) == {"step": steps.start}
    for step in steps:
        losses.append(cross_entropy(model, batch(step)))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer), scaler.update(), scheduler.step(), optimizer.zero_grad()
    assert scaler.get_scale() == 2.0 ** (16 + steps.stop // 2)
    fsdpkit.save(folder, model, optimizer, scheduler=scheduler, scaler=scaler, step=steps.stop)
    return model, losses


def accelerate_run(steps, folder, own_files=False):
    accelerator, model, losses = new_accelerator(RECIPE, step_scheduler_with_optimizer=False), new_model(steps), []
    model, optimizer, scheduler = accelerator.prepare(model, *optimizer_and_scheduler(model))
    if steps.start:
        accelerator.load_state(folder) if own_files else fsdpkit.load(folder, model, optimizer, scheduler=scheduler)
    for step in steps:
        losses.append(cross_entropy(model, batch(step)))
        accelerator.backward(losses[-1])
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    accelerator.save_state(folder) if own_files else fsdpkit.save(folder, model, optimizer, scheduler=scheduler)
    return model, losses


def lightning_run(steps, folder, own_files=False):
    import lightning.pytorch as pl

    losses = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_model(steps)

        def training_step(self, step):
            losses.append(cross_entropy(self.net, batch(step)))
            return losses[-1]

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_scheduler(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def on_train_start(self):
            if steps.start and not own_files:
                fsdpkit.load(folder, self.net, self.optimizers(), scheduler=self.lr_schedulers())

        def on_train_end(self):
            if own_files:
                self.trainer.save_checkpoint(folder / "last.ckpt")
            else:
                fsdpkit.save(folder, self.net, self.optimizers(), scheduler=self.lr_schedulers())

    from_file, module = own_files and steps.start, Module()
    settings = QUIET | {"max_epochs": 2 if from_file else 1, "use_distributed_sampler": False}
    trainer = pl.Trainer(
        devices=dist.get_world_size(), strategy=RECIPE.strategy(), enable_checkpointing=False, **settings
    )
    trainer.fit(module, DataLoader(steps, batch_size=None), ckpt_path=folder / "last.ckpt" if from_file else None)
    return module.net, losses


def assert_follows(run, steps, folder, expected, **options):
    model, losses = run(steps, folder, **options)
    with torch.no_grad():  # in evaluation, the loss depends on BatchNorm's statistics
        mean = torch.stack([*losses, cross_entropy(model.eval(), batch(99))]) / rank_and_count()[1]
    if dist.is_initialized():
        dist.all_reduce(mean)
    torch.testing.assert_close(mean[:-1].tolist(), expected[steps.start : steps.stop], atol=1e-5, rtol=0)
    if steps == AFTER:
        assert mean[-1].item() == pytest.approx(expected[-1], abs=1e-5)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    model, losses = plain_run(range(AFTER.stop), tmp_path_factory.mktemp("uninterrupted"), shard=False)
    return [loss.item() for loss in (*losses, cross_entropy(model.eval(), batch(99)))]


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 2), (2, 3), (1, 2), (3, 2)])
@pytest.mark.parametrize(
    ("run", "options"),
    [
        (plain_run, {}),
        (lightning_run, {}),
        (lightning_run, {"own_files": True}),
        (accelerate_run, {}),
        (accelerate_run, {"own_files": True}),
    ],
)
def test_another_number_of_ranks(run, options, before, after, expected, on_ranks, tmp_path):
    for ranks, steps in ((before, BEFORE), (after, AFTER)):
        on_ranks(ranks, assert_follows, run=run, steps=steps, folder=tmp_path, expected=expected, **options)


def test_between_ranks_and_a_plain_model_with_no_process_group(expected, on_ranks, tmp_path):
    on_ranks(2, assert_follows, run=plain_run, steps=BEFORE, folder=tmp_path, expected=expected)
    assert_follows(plain_run, AFTER, tmp_path, expected, shard=False)
    assert_follows(plain_run, BEFORE, tmp_path, expected, shard=False)
    on_ranks(2, assert_follows, run=plain_run, steps=AFTER, folder=tmp_path, expected=expected)


def test_from_one_interface_to_another(expected, on_ranks, tmp_path):
    on_ranks(2, assert_follows, run=lightning_run, steps=BEFORE, folder=tmp_path, expected=expected)
    on_ranks(3, assert_follows, run=accelerate_run, steps=AFTER, folder=tmp_path, expected=expected)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def save_with_own_seeds(folder):
    _, model = pair(StemAndPairs)
    seed_all(10 + dist.get_rank())
    fsdpkit.save(folder, model, torch.optim.SGD(model.parameters()), position=dist.get_rank())


def assert_resumed_seeds(folder, seeds, resumed_seeds, positions):
    rank, (_, model) = dist.get_rank(), pair(StemAndPairs)
    seed_all(seeds[rank])
    fsdpkit.load(folder, model)  # weights alone leave the generators as they are
    actual = draws()
    assert fsdpkit.load(folder, model, torch.optim.SGD(model.parameters())) == {"position": positions[rank]}
    resumed = draws()
    seed_all(seeds[rank])
    assert actual == draws()
    if resumed_seeds[rank] is not None:
        seed_all(resumed_seeds[rank])
    assert resumed == draws()


def test_random_state_and_values_are_each_ranks_own(on_ranks, tmp_path):
    on_ranks(2, save_with_own_seeds, folder=tmp_path)
    for seeds, resumed, positions in (
        ((0, 0), (10, 11), (0, 1)),
        ((0, 0, 0), (10, 11, 10), (0, 0, 0)),
        ((0, 1, 2), (10, 11, None), (0, 0, 0)),
    ):
        on_ranks(
            len(seeds), assert_resumed_seeds, folder=tmp_path, seeds=seeds, resumed_seeds=resumed, positions=positions
        )


def released_run(shard):
    """The model and the first step that the fixture was saved after, on two ranks."""
    model = nn.Sequential(nn.BatchNorm1d(2), feed_forward(2))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter).cos())
    optimizer, scheduler = optimizer_and_scheduler(RECIPE.apply(model) if shard else model)

    def step():
        model(torch.arange(8.0).view(4, 2).sin()).square().mean().backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()

    return model, optimizer, scheduler, step


@pytest.mark.ranks(3)
def test_a_checkpoint_of_format_1_still_resumes():
    (plain, *_, plain_step), (model, optimizer, scheduler, step) = released_run(False), released_run(True)
    assert fsdpkit.load(FIXTURE, model, optimizer, scheduler=scheduler) == {"step": 1}
    plain_step()
    for _ in range(2):
        plain_step(), step()
    assert_same_weights(plain, model)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_the_export_command(tmp_path, capsys):
    plain, *_, step = released_run(False)
    step()
    file = tmp_path / "new" / "weights.safetensors"
    assert main(["export", str(FIXTURE), str(file)]) == 0
    assert capsys.readouterr().out == f"{file}\n"
    torch.testing.assert_close(safetensors.torch.load_file(file), dict(plain.state_dict()))
    for arguments, message in {
        (tmp_path / "missing", file): "does not exist",
        (FIXTURE, file, "--part", "modle"): "Did you mean 'model'",
        (FIXTURE, file / "below"): "Could not write",
    }.items():
        assert main(["export", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
