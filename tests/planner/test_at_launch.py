"""`parallelism="auto"` on virtual GPUs, and saved plans."""

import contextlib
import json
import os
import re
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from fsdpkit.plan.saved import read_plan
from tests.integrations.test_accelerate import new_accelerator
from tests.planner import subjects

HERE = Path(__file__).parent
FIXTURE = HERE.parent / "fixtures/plan-1.json"
small_gpus = pytest.mark.virtual_gpus("2x300MiB", ranks=2, shapes_only=True)


def test_lightning_falls_back_to_a_split(simulate, capfd):
    outcome = simulate(HERE / "long_sequences.py", 24_000, 24, gpus="4x700MiB", shapes_only=True)
    log = capfd.readouterr().err
    assert (outcome.failure, outcome.steps) == (None, 2) and all(usage.peak_allocated for usage in outcome.usages)
    assert "Chose to split over" in log and "the global batch is" in log and "Too much: replicate" in log


@pytest.mark.slow
@small_gpus
def test_an_outside_launcher_is_told_the_command():
    model = subjects.encoder(64, 40)
    with pytest.raises(FsdpkitError, match=r"fits only when it is split.*Run `python "):
        recipes.auto(example=torch.ones(1, 24_000, 16)).apply(model)
    assert all(type(weight) is nn.Parameter and weight.is_cpu for weight in model.parameters())


@small_gpus
def test_accelerate_plans_with_its_first_batch_and_its_trial_steps_reach_nothing(tmp_path):
    log = tmp_path / "steps.log"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        address = server.getsockname()

        def report(*_):
            os.system(f"echo system >> {log}")
            subprocess.run(["sh", "-c", f"echo child >> {log}"], check=True)
            with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
                client.sendto(b"step", address)

        accelerator, model = recipes.auto().accelerator(), subjects.encoder(64, 2)
        model.register_forward_hook(report)
        accelerator.prepare(model, DataLoader([(torch.ones(8, 16), 0)] * 4, batch_size=2))
        assert "Chose to replicate" in str(fsdpkit.describe(model)) and not log.exists()
        with pytest.raises(BlockingIOError):
            server.recv(8)


@small_gpus
def test_the_log_says_why_one_rank_had_no_batch():
    class Asks(list):
        def __getitem__(self, index):
            if os.environ["RANK"] == "1":
                torch.distributed.all_reduce(torch.ones(1))
            return torch.ones(8, 16)

    accelerator, model = new_accelerator(recipes.auto()), subjects.encoder(64, 2)
    accelerator.prepare(model, DataLoader(Asks(range(4))))
    text = " ".join(str(fsdpkit.describe(model)).split())
    assert "sharded" in text and "no batch could be read: it talks to the other ranks. Give example=" in text


@pytest.mark.parametrize("first", ["short", pytest.param("long", marks=pytest.mark.slow)])
def test_a_later_trainer_plans_for_its_own_batch(first, simulate, capfd):
    outcome = simulate(HERE / "two_trainers.py", first, gpus="2x300MiB", shapes_only=True)
    assert outcome.failure is None
    choices = re.findall(r"Chose to (\w+)[^:]*: on virtual GPUs it reserves ([\d.]+)", capfd.readouterr().err)
    assert len(choices) == 2 and choices[0] != choices[1]
    assert [layout for layout, _ in choices] == ["replicate" if first == "short" else "split"] * 2


@small_gpus
def test_a_model_that_cannot_be_simulated_is_sharded():
    model = subjects.encoder(64, 2)
    model.lock = threading.Lock()
    recipes.auto(example=torch.ones(1, 8, 16)).apply(model)
    assert (
        "sharded" in (text := str(fsdpkit.describe(model))) and "not counted, since the model cannot be pickled" in text
    )
    assert model(torch.ones(1, 8, 16)).device.index == int(os.environ["LOCAL_RANK"])


@pytest.mark.ranks(2)
def test_a_plan_of_version_1_applies():
    model = recipes.auto(plan=FIXTURE).apply(subjects.encoder(64, 4))
    description = fsdpkit.describe(model)
    assert description.precision == "bf16" and "recipe's plan" in str(description)
    assert read_plan(FIXTURE).to_json() == FIXTURE.read_text()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        (None, {"fsdpkit_plan": 2}, "has version 2, and this fsdpkit reads up to 1"),
        ("model", {"digest": "0", "parameters": 7}, "for Sequential with 7 parameters.*this model is Sequential with"),
        ("hardware", {"ranks": 8}, "for 8 ranks.*there are 2"),
        ("hardware", {"ranks": "2"}, "hardware.ranks must be a whole number"),
        ("options", {"stage": 2}, "Did you mean 'stages'"),
        ("options", {"precision": "half"}, "Did you mean 'fp16'"),
    ],
)
def test_another_plan_is_refused_with_the_difference(section, change, message, tmp_path):
    stored = json.loads(FIXTURE.read_text())
    (stored[section] if section else stored).update(change)
    (path := tmp_path / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    with pytest.raises(FsdpkitError, match=message):
        recipes.auto(plan=path).apply(subjects.encoder(64, 4))


@small_gpus
def test_a_plan_for_other_gpus_is_refused():
    with pytest.raises(FsdpkitError, match="for GPUs of 1.00 GiB, and these have 300.00 MiB"):
        recipes.auto(plan=FIXTURE).apply(subjects.encoder(64, 4))
