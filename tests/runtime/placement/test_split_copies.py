"""Copies of a split model on two ranks of four virtual GPUs, through each interface, against a single process."""

import copy
import importlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from fsdpkit.runtime.distributed.ranks import default_device
from tests.integrations.test_accelerate import new_accelerator
from tests.models import CASES, TwoHalves
from tests.parity import TIGHT, assert_same_on_all_ranks, backward_both, counted_collectives, pair
from tests.runtime.placement.test_split import HALVES, assert_same_gradients

pytestmark = pytest.mark.virtual_gpus(4, ranks=2)

SPLIT = recipes.auto(precision="fp32", parallelism="split")
SHARD = recipes.auto(precision="fp32", parallelism="shard", **TIGHT)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


@pytest.fixture(autouse=True)
def own_gpu():
    """As in a new process, whatever GPU an earlier Trainer has chosen."""
    yield
    torch.cuda.set_device(dist.get_rank() if dist.is_initialized() else 0)


@pytest.fixture
def shared_folder(tmp_path):
    return tmp_path.parent.parent / tmp_path.name  # each rank has a tmp_path of its own


@pytest.mark.parametrize(("parallelism", "gpus"), [("split", 2), ("replicate", 1)])
@pytest.mark.parametrize("name", ["stem_and_pairs", "unet3d", "gpt2"])
def test_gradients_are_the_mean_over_the_copies(name, parallelism, gpus):
    plain, split = pair(CASES[name].build, parallelism=parallelism)
    ours = {weight.device.index for weight in split.parameters()}
    assert ours == set(range(dist.get_rank(), 2 * gpus, 2))
    for step in range(2):  # which accumulates
        backward_both(plain, split, CASES[name], step=step)
        assert_same_gradients(plain, split)
    for buffer in split.buffers():
        assert_same_on_all_ranks(buffer.to(default_device()))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.unused = nn.Linear(2, 2), nn.Linear(2, 2)
        self.branches = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    def forward(self, x, branch):
        return self.branches[branch](self.stem(x)).sum()


def test_ranks_start_alike_and_may_use_different_weights():
    torch.manual_seed(default_device().index)
    split = recipes.auto(precision="fp32", placement={"stem": 0, "branches": 1}).apply(Branching())
    other = copy.deepcopy(split)
    plain = Branching().to(default_device())
    plain.load_state_dict(split.state_dict())
    inputs = torch.ones(1, 2, device=default_device())
    (plain(inputs, 0) + plain(inputs, 1)).backward()
    for model in (split, other):
        with counted_collectives() as counts, model.no_sync():
            model(inputs, dist.get_rank()).backward()
        assert not counts
        model(inputs, dist.get_rank()).backward()
        assert_same_gradients(plain, model)


def test_a_layer_that_is_added_later_trains_from_the_first_ranks_values():
    plain, split = pair(TwoHalves, placement=HALVES)
    for model, seed in ((plain, 0), (split, dist.get_rank())):
        torch.manual_seed(seed)
        model.second.out = nn.Linear(15, 5).to(default_device())
    backward_both(plain, split, CASES["two_halves"])
    assert_same_gradients(plain, split)


def test_too_many_processes_are_refused_with_the_command():
    with pytest.raises(FsdpkitError, match="needs 4 GPUs, but each of the 2 processes has only 2.* `python`"):
        recipes.auto(stages=4).apply(TwoHalves())


def new_run(steps):
    torch.manual_seed(steps.start)  # so that a resumed run starts from other weights
    return CASES["gpt2"].build()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def loss_at(model, step, rank):
    ids = torch.randint(3, 50, (2, 2, 5), generator=torch.Generator().manual_seed(step))[rank].flatten(0, -2)
    return model(input_ids=ids.cuda(), labels=ids.cuda()).loss


def plain_run(recipe, steps, folder):
    model, losses = recipe.apply(new_run(steps)), []
    optimizer = adamw(model)
    if steps.start:
        fsdpkit.load(folder, model, optimizer)
    for step in steps:
        losses.append(loss_at(model, step, dist.get_rank()))
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    fsdpkit.save(folder, model, optimizer)
    return model, losses


def accelerate_run(recipe, steps, folder):
    accelerator, model, losses = new_accelerator(recipe), new_run(steps), []
    model, optimizer = accelerator.prepare(model, adamw(model))
    if steps.start:
        accelerator.load_state(folder)
    for step in steps:
        losses.append(loss_at(model, step, dist.get_rank()))
        accelerator.backward(losses[-1])
        optimizer.step(), optimizer.zero_grad()
    accelerator.save_state(folder)
    return model, losses


def lightning_run(recipe, steps, folder):
    pl, losses = importlib.import_module("lightning.pytorch"), []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = new_run(steps)

        def training_step(self, step):
            losses.append(loss_at(self.net, step, self.global_rank))
            return losses[-1]

        def on_before_optimizer_step(self, optimizer):
            assert pl.utilities.grad_norm(self, 2)["grad_2.0_norm_total"] > 0

        def configure_optimizers(self):
            return adamw(self)

    module, file = Module(), Path(folder, "last.ckpt")
    options = QUIET | {"max_epochs": 1 + bool(steps.start), "use_distributed_sampler": False}
    trainer = pl.Trainer(devices=4 if recipe.splits else 2, strategy=recipe.strategy(), **options)
    trainer.fit(module, DataLoader(steps, batch_size=None), ckpt_path=file if steps.start else None)
    trainer.save_checkpoint(file)
    return module, losses


def fabric_run(recipe, steps, folder):
    from lightning.fabric import Fabric

    fabric = Fabric(devices=4 if recipe.splits else 2, strategy=recipe.strategy())
    fabric.launch()
    model, losses = new_run(steps), []
    model, optimizer = fabric.setup(model, adamw(model))
    state = {"model": model, "optimizer": optimizer}
    if steps.start:
        fabric.load(folder / "last.ckpt", state)
    for step in steps:
        losses.append(loss_at(model, step, fabric.global_rank))
        fabric.backward(losses[-1])
        optimizer.step(), optimizer.zero_grad()
    fabric.save(folder / "last.ckpt", state)
    return model, losses


@pytest.fixture(scope="module")
def expected():
    model, losses = new_run(range(4)).cuda(), []
    optimizer = adamw(model)
    for step in range(4):
        losses.append(loss_at(model, step, slice(None)))
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("layouts", [(SHARD, SPLIT), (SPLIT, SHARD)], ids=["shard-split", "split-shard"])
@pytest.mark.parametrize("run", [plain_run, accelerate_run, lightning_run, fabric_run])
def test_a_run_continues_under_the_other_layout(run, layouts, expected, shared_folder):
    for recipe, steps in zip(layouts, (range(2), range(2, 4)), strict=True):
        model, losses = run(recipe, steps, shared_folder)
        assert len({weight.device for weight in model.parameters()}) == 1 + recipe.splits
        total = torch.tensor([loss.item() for loss in losses], device="cuda")
        dist.all_reduce(total)
        assert (total / 2).tolist() == pytest.approx(expected[steps.start : steps.stop], abs=1e-5)
