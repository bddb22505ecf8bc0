"""Sharding within a machine and replication across machines, and the end of a job when a rank dies."""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import fsdpkit
from fsdpkit.planner.machines import choose_shard_ranks
from fsdpkit.runtime.fsdp.shards import local
from fsdpkit.structure.weights import find_weights
from tests.models import CASES, StemAndPairs
from tests.parity import LAYOUTS, TIGHT, assert_same_weights, assert_trains_alike, backward_both, pair, whole
from tests.rank_pool import free_port
from tests.runtime.checkpoint.test_saving import adamw, train
from tests.test_programs import ROOT

PAIRS = CASES["stem_and_pairs"]


def test_two_torchrun_nodes_train_alike_and_learn_why_a_rank_died(tmp_path):
    launch = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = ["--local-addr=127.0.0.1", "-m", "tests.machines_job", tmp_path / "run"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    nodes, logs = [], [tmp_path / f"node{node}.log" for node in range(2)]
    try:
        for node, log in enumerate(logs):
            command = [sys.executable, "-m", "torch.distributed.run", *launch, f"--node-rank={node}", *job]
            with log.open("w") as stream:
                nodes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stream, stderr=stream))
        assert [node.wait(timeout=300) for node in nodes] == [1, 1]
    finally:
        for node in nodes:
            node.terminate()
    first, second = (log.read_text() for log in logs)
    assert (first + second).count("has the gradients of a single process") == 4, first + second
    assert "Sharded within each machine (2 ranks) and replicated across the 2" in first
    assert "rank 3 failed first, with KeyError: 'no such sample'" in first


@pytest.mark.ranks(4)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("layout", "shard_ranks"), [("default", 2), ("checkpointed", 2), ("tight", 1)])
def test_gradients_match(layout, shard_ranks, precision):
    plain, model = pair(PAIRS.build, precision, shard_ranks=shard_ranks, **LAYOUTS[layout])
    assert len(local(model.stem[1].weight)) == 16 // shard_ranks
    assert_trains_alike(plain, model, PAIRS, precision)


@pytest.mark.ranks(4)
def test_accumulation_clipping_and_an_overflow():
    plain, model = pair(PAIRS.build, shard_ranks=2, **TIGHT)
    with model.no_sync():
        backward_both(plain, model, PAIRS, step=0)
    backward_both(plain, model, PAIRS, step=1)
    torch.testing.assert_close(*(whole(torch.nn.utils.clip_grad_norm_(m.parameters(), 0.1)) for m in (model, plain)))
    for each in (plain, model):
        (optimizer := adamw(each)).step()
    scaler, logits = torch.amp.GradScaler("cpu"), model(PAIRS.batch()[0])
    scaler.scale(logits[:, 0].sum() * (torch.inf if dist.get_rank() == 3 else 1)).backward()
    scaler.step(optimizer)
    assert_same_weights(plain, copy.deepcopy(model))


@pytest.mark.ranks(4)
def test_resuming_between_numbers_of_copies(tmp_path):
    plain, _ = pair(StemAndPairs)
    train(plain, adamw(plain), PAIRS, range(3))
    for step, shard_ranks in enumerate((2, 4, 2)):
        model = pair(StemAndPairs, shard_ranks=shard_ranks)[1]
        optimizer = adamw(model)
        if step:
            fsdpkit.load(tmp_path, model, optimizer)
        train(model, optimizer, PAIRS, [step])
        fsdpkit.save(tmp_path, model, optimizer)
    assert_same_weights(plain, model)


@pytest.mark.parametrize(
    ("billions", "ranks", "per_machine", "expected"),
    [(7, 64, 8, 8), (70, 64, 8, 64), (7, 8, 8, 8), (7, 4, 1, 4), (7, 12, 8, 12), (7, 16, None, 16)],
)
def test_a_model_is_sharded_within_a_machine_if_it_fits(billions, ranks, per_machine, expected):
    weights = find_weights(torch.nn.Linear(billions, 10**9, bias=False, device="meta"))
    with patch("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30)):
        assert choose_shard_ranks(weights, None, ranks, per_machine, torch.device("cuda", 0))[0] == expected
