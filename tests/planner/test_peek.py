"""Reading a batch for the planner leaves no trace in the training process or in the user's files."""

import multiprocessing
import os
import random
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import filelock
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fsdpkit.planner import isolation
from fsdpkit.planner.at_launch import workload_of
from fsdpkit.planner.peek import peek
from fsdpkit.simulator.sandbox.denial import landlock


class Calling(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.read(index)


def batch_from(read):
    return peek(lambda: DataLoader(Calling(read), 4, shuffle=True))()


def test_no_generator_is_drawn_from_and_nothing_is_kept():
    own, opened = np.random.default_rng(0), []

    def read(index):
        opened.append(index)
        return torch.rand(2) + random.random() + np.random.rand() + own.random()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2], own.bit_generator.state

    before = states()
    assert batch_from(read).shape == (4, 2)
    assert states() == before and not opened


def test_open_files_sockets_and_shared_memory_stay_as_they_are(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(100)))
    counter, shared = multiprocessing.Value("i", 5), torch.ones(3).share_memory_()
    mapped = np.memmap(tmp_path / "mapped", mode="w+", shape=4)
    ours, theirs = socket.socketpair()
    theirs.send(b"message")
    with ours, theirs, (tmp_path / "data").open("rb", buffering=0) as data, (tmp_path / "log").open("w") as log:
        data.seek(10)
        log.write("once")

        def read(index):
            with counter.get_lock():
                counter.value += 1
            shared.add_(1), mapped.fill(7), os.read(ours.fileno(), 1), print("read", file=log, flush=True)
            return torch.tensor([data.read(1)[0], counter.value])

        assert batch_from(read).tolist() == [[10, 6], [11, 7], [12, 8], [13, 9]]
        assert (data.tell(), counter.value, ours.recv(9)) == (10, 5, b"message")
    assert shared.tolist() == [1, 1, 1] and not mapped.any() and (tmp_path / "log").read_text() == "once"


def test_a_dataset_that_logs_and_caches_gives_a_batch_and_leaves_no_file(tmp_path):
    def read(index):
        os.makedirs(tmp_path, exist_ok=True)
        with open(tmp_path / "log", "a") as log:
            log.write("read")
        with tempfile.TemporaryDirectory() as folder, filelock.FileLock(tmp_path / "lock"):
            Path(folder, "decoded").write_text("sample")
        os.system(f"touch {tmp_path}/touched")
        torch.save(torch.full((2,), index), tmp_path / f"{index}.pt")
        return torch.load(tmp_path / f"{index}.pt")

    assert batch_from(read)[:, 0].tolist() == [0, 1, 2, 3]
    assert not list(tmp_path.iterdir())


def test_a_program_that_the_dataset_runs_changes_no_file(tmp_path):
    try:
        landlock.version()
    except OSError:
        pytest.skip("this kernel has no Landlock")
    command = ["sh", "-c", f"touch {tmp_path}/cache; echo 7"]
    assert batch_from(lambda _: int(subprocess.check_output(command))).tolist() == [7] * 4
    assert not list(tmp_path.iterdir())


def test_the_largest_batch_and_the_users_own_sampler():
    assert peek(lambda: DataLoader([torch.ones(length) for length in (2, 3, 9, 4)]))().shape == (1, 9)
    by_name = {name: torch.ones(2) for name in "abcdef"}
    assert peek(lambda: DataLoader(by_name, batch_sampler=[["a"], ["b"], ["c", "d", "e"]]))().shape == (3, 2)


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.ones(2)


def test_where_there_is_no_batch_the_reason_is_given(tmp_path):
    (precious := tmp_path / "precious").write_text("data")
    large = torch.zeros(2**25).share_memory_()
    for reason, loader in {
        "list_iterator, not from a DataLoader": iter([1]),
        "the dataset is iterable": DataLoader(Stream()),
        "the loader is empty": DataLoader([]),
        "ZeroDivisionError: division by zero": DataLoader(Calling(lambda _: 1 / 0)),
        f"Planning may not change {precious}": DataLoader(Calling(lambda _: precious.unlink())),
        "it crashed": DataLoader(Calling(lambda _: large[:1].fill_(1))),
    }.items():
        assert reason in workload_of(nn.Linear(1, 1), None, peek(lambda loader=loader: loader))
    assert precious.exists() and not large[0]
    with patch.object(isolation, "_MOST_SECONDS", 0.1), pytest.raises(isolation.IsolationError, match="took more"):
        batch_from(lambda _: time.sleep(9))


def test_with_an_example_the_loader_is_not_asked_for():
    assert workload_of(nn.Linear(1, 1), torch.ones(3, 1), lambda: 1 / 0).batch_size == 3
