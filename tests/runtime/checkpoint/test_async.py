"""`save_async` returns before the files are written, saves the state of its call, and loses no failure."""

import copy
import gc
import os
import threading
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from fsdpkit.runtime.checkpoint.tensors import Writer
from tests.models import CASES, StemAndPairs
from tests.parity import TIGHT, assert_same_weights, pair
from tests.runtime.checkpoint.test_saving import adamw, files_limited_to, train
from tests.simulator.places import two_ranks
from tests.test_programs import run

CASE = CASES["stem_and_pairs"]


@contextmanager
def writing_held_back():
    may_write, write_data = threading.Event(), Writer.write_data
    with patch.object(Writer, "write_data", lambda *arguments: may_write.wait(60) and write_data(*arguments)):
        try:
            yield
        finally:
            may_write.set()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [TIGHT, {"parallelism": "replicate"}])
def test_training_goes_on_and_the_checkpoint_is_that_of_the_call(layout, tmp_path):
    other, model = pair(StemAndPairs, **layout)
    train(model, optimizer := adamw(model), CASE, [0])
    fsdpkit.save(tmp_path / "expected", model, optimizer)
    history = [1]
    with writing_held_back():
        future = fsdpkit.save_async(tmp_path / "run", model, optimizer, history=history)
        history.append(2)
        optimizer.param_groups[0]["lr"] = 0.5
        train(model, optimizer, CASE, [1, 2])
        assert isinstance(future, Future) and not future.done() and not (tmp_path / "run").exists()
        dist.barrier()
    expected, states = copy.deepcopy(other), []
    for plain, name, values in ((other, "run", {"history": [1]}), (expected, "expected", {})):
        own = adamw(plain)
        assert fsdpkit.load(tmp_path / name, plain, own) == values  # which waits
        states.append((plain.state_dict(), own.state_dict()["state"], own.param_groups[0]["lr"]))
    assert future.done() and future.result() is None
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.ranks(2)
def test_a_failure_is_raised_by_the_future_or_else_by_the_next_save(tmp_path):
    plain, model = pair(StemAndPairs)
    fsdpkit.save(tmp_path, model)
    train(model, optimizer := adamw(model), CASE, [0])
    for is_asked in (True, False):
        with files_limited_to(20_000) if dist.get_rank() == 1 else nullcontext():
            wait([future := fsdpkit.save_async(tmp_path, model, optimizer)])
        with pytest.raises(FsdpkitError, match="Could not save .* and left it as it was"):
            future.result() if is_asked else fsdpkit.save(tmp_path, model)
        fsdpkit.load(tmp_path, other := StemAndPairs())
        assert_same_weights(plain, other, tolerance=0)
    assert sorted(os.listdir(tmp_path)) == ["fsdpkit-shards-1", "fsdpkit.json"]


# Scripts that end without a look at the future, while the files are still being written.
CARELESS = """
import multiprocessing, resource, sys, time
import torch, torch.distributed as dist, fsdpkit
from fsdpkit.runtime.checkpoint.tensors import Writer

write_data = Writer.write_data
Writer.write_data = lambda *arguments: time.sleep(0.3) or write_data(*arguments)

def destroys_the_group(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    fsdpkit.save_async("run", torch.nn.Linear(2, 2), step=1)
    dist.destroy_process_group()

def fills_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    fsdpkit.save_async("run", torch.nn.Linear(200, 200), step=2)

fork = multiprocessing.get_context("fork")
ranks = [fork.Process(target=destroys_the_group, args=(rank,)) for rank in range(2)]
for jobs in (ranks, [fork.Process(target=fills_the_disk)]):
    [job.start() for job in jobs], [job.join() for job in jobs]
    print([job.exitcode for job in jobs], flush=True)
fills_the_disk()
"""


def test_a_script_that_just_ends_gets_its_checkpoint_or_fails(tmp_path):
    result = run("-c", CARELESS, tmp_path, folder=tmp_path, status=1)
    assert result.stdout.split("\n") == ["[0, 0]", "[1]", ""]
    assert result.stderr.count("its result was never asked for") == 2 and "Warning" not in result.stderr
    assert fsdpkit.load(tmp_path / "run", nn.Linear(2, 2)) == {"step": 1}


@two_ranks
def test_on_gpus_whose_process_group_has_only_nccl(tmp_path):
    folder = tmp_path.parent.parent / tmp_path.name  # each rank has a tmp_path of its own
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("nccl")
    model = recipes.auto(**TIGHT).apply(StemAndPairs())
    train(model, optimizer := adamw(model), CASE, [0])
    gc.collect()  # or what earlier tests left may be freed during the save
    expected, before = fsdpkit.full_state_dict(model), torch.cuda.memory_allocated()
    future = fsdpkit.save_async(folder, model, optimizer)
    assert torch.cuda.memory_allocated() == before
    train(model, optimizer, CASE, [1])
    future.result()
    fsdpkit.load(folder, model, optimizer)
    torch.testing.assert_close(fsdpkit.full_state_dict(model), expected, atol=0, rtol=0)
    dist.destroy_process_group()
