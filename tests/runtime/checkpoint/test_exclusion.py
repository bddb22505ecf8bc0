"""Saves keep out of each other's way, survive a kill at any step, and delete nothing but what they replace."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import fsdpkit
from fsdpkit import FsdpkitError
from fsdpkit.cli.main import main
from fsdpkit.runtime.checkpoint import drafts, locking, training_state
from tests.runtime.checkpoint.test_resuming import FIXTURE
from tests.test_programs import ROOT, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


def test_racing_jobs_leave_one_step():
    kinds = ("save_async", "export-folder", "accelerate", "lightning")
    output = run(ROOT / "benchmarks/racing_saves.py", "--pairs=3", "--width=64", "--kinds", *kinds).stdout
    assert output.count("each left a checkpoint of one step") == len(kinds)


@pytest.mark.parametrize(
    "kinds", ["save export-folder accelerate", pytest.param("export-file fabric transformers", marks=pytest.mark.slow)]
)
def test_a_kill_before_any_rename_or_deletion_leaves_one_step(kinds):
    output = run(ROOT / "benchmarks/killed_saves.py", "--every-step", "--width=8", "--kinds", *kinds.split()).stdout
    assert output.count("no checkpoint lost") == 3 and " 0 kills" not in output


# Holds the lock of a folder as another machine would. Its kernel's locks may reach us, or not.
HOLDER = """
import fcntl, importlib.util, pathlib, socket, sys
spec = importlib.util.spec_from_file_location("locking", sys.argv[1])
spec.loader.exec_module(locking := importlib.util.module_from_spec(spec))
locking._HEARTBEAT_SECONDS = 0.02
socket.gethostname = lambda: "far-away"
if sys.argv[3] == "local":
    fcntl.lockf = lambda *_: None
print(locking.Lock(pathlib.Path(sys.argv[2])).acquire(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("kernel_locks", ["shared", "local"])
def test_a_holder_on_another_machine_is_waited_for_until_it_is_killed(kernel_locks, tmp_path):
    command = [sys.executable, "-c", HOLDER, locking.__file__, tmp_path / ".fsdpkit-partial", kernel_locks]
    with (
        patch.object(locking, "_LEASE_SECONDS", 0.5),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
    ):
        assert holder.stdout.readline() == b"None\n"
        with (
            patch.object(drafts, "_GIVE_UP_POLLS", 16),
            pytest.raises(FsdpkitError, match=f"still being saved to by process {holder.pid} on far-away"),
        ):
            fsdpkit.save(tmp_path, nn.Linear(1, 1))
        holder.kill()
        fsdpkit.save(tmp_path, nn.Linear(1, 1))
    assert sorted(os.listdir(tmp_path)) == ["fsdpkit-shards-1", "fsdpkit.json"]


def test_threads_take_turns_on_a_file_system_without_locks(tmp_path):
    inside, most = [], []

    def hold(_):
        with drafts.drafting(tmp_path / "run"):
            inside.append(1), time.sleep(0.01), most.append(len(inside)), inside.pop()

    with patch("fcntl.lockf", side_effect=OSError(errno.ENOSYS, "no locks")), ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, range(8)))
    assert most == [1] * 8 and not os.listdir(tmp_path)


class Meanwhile:
    """Runs `action` in the middle of a save, when it is pickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        (thread := threading.Thread(target=self.action)).start()
        thread.join()
        return int, ()


def test_a_save_that_was_taken_for_dead_fails_and_leaves_its_successors_checkpoint(tmp_path):
    def take_over():
        next(tmp_path.glob(".fsdpkit-partial/*.lock")).unlink()
        fsdpkit.save(tmp_path, nn.Linear(1, 1), step=2)

    with pytest.raises(FsdpkitError, match="stalled and another job took over"):
        fsdpkit.save(tmp_path, nn.Linear(1, 1), step=Meanwhile(take_over))
    assert fsdpkit.load(tmp_path, nn.Linear(1, 1)) == {"step": 2}


def test_a_folder_that_appears_during_the_first_save_keeps_its_files(tmp_path):
    def start_a_log():
        (tmp_path / "run").mkdir()
        (tmp_path / "run/log").write_text("mine")

    fsdpkit.save(tmp_path / "run", nn.Linear(1, 1), step=Meanwhile(start_a_log))
    assert fsdpkit.load(tmp_path / "run", nn.Linear(1, 1)) == {"step": 0}
    assert (tmp_path / "run/log").exists() and os.listdir(tmp_path) == ["run"]


def test_a_load_that_a_save_overtakes_gives_the_new_checkpoint(tmp_path):
    fsdpkit.save(tmp_path, nn.Linear(2, 2), step=1)
    new, read_objects, saves = nn.Linear(2, 2), training_state.read_objects, iter([2])

    def overtaken(*arguments):
        objects = read_objects(*arguments)
        for step in saves:
            fsdpkit.save(tmp_path, new, step=step)
        return objects

    with patch.object(training_state, "read_objects", overtaken):
        assert fsdpkit.load(tmp_path, model := nn.Linear(2, 2)) == {"step": 2}
    assert torch.equal(model.weight, new.weight)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("manifest", [None, "{", '{"format": 2}', "hostile"])
def test_shards_that_no_manifest_accounts_for_are_kept(manifest, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    (tmp_path / "precious").write_text("mine")
    fields = json.loads((folder / "fsdpkit.json").read_text())
    (folder / "fsdpkit.json").unlink()
    before = contents(tmp_path)
    if manifest == "hostile":
        manifest = json.dumps(fields | {"files": {"../../precious": [4, 0]}})
    if manifest:
        (folder / "fsdpkit.json").write_text(manifest)
    with pytest.raises(FsdpkitError, match="left it as it was"):
        fsdpkit.save(folder, nn.Linear(1, 1), bad=lambda: 0)
    for _ in range(2):
        fsdpkit.save(folder, nn.Linear(1, 1))
    assert before.items() <= contents(tmp_path).items()


def test_a_save_deletes_only_the_files_that_it_replaces(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    mine = ["run/fsdpkit-shards-1/notes", "run/fsdpkit-shards-2/notes", "run/.fsdpkit-partial/a", ".run.partial/a"]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    fsdpkit.save(folder, nn.Linear(1, 1))
    left = {str(name) for name in contents(tmp_path) if "shards-3" not in str(name)}
    assert left == {*mine, "run/fsdpkit.json"}


def test_a_failure_of_the_last_rename_leaves_the_earlier_checkpoint(tmp_path):
    fsdpkit.save(tmp_path, nn.Linear(1, 1), step=1)
    before, replace = contents(tmp_path), Path.replace

    def fail_on_the_manifest(source, target):
        if target.name == "fsdpkit.json":
            raise OSError(errno.EIO, "Input/output error")
        return replace(source, target)

    with patch.object(Path, "replace", fail_on_the_manifest), pytest.raises(FsdpkitError, match="left it as it was"):
        fsdpkit.save(tmp_path, nn.Linear(1, 1), step=2)
    assert contents(tmp_path) == before


def test_a_killed_export_is_cleared_by_the_next_under_any_name(tmp_path):
    for dead in (".step-1.safetensors.fsdpkit-partial", ".step-2.partial"):
        (tmp_path / dead / "fsdpkit-host-1-a-b").mkdir(parents=True)
        (tmp_path / dead / "fsdpkit-host-1-a-b/half").write_text("half")
    with drafts.drafting(tmp_path / "live") as live:
        fsdpkit.export(nn.Linear(1, 1), tmp_path / "step-3.safetensors")
        assert live.path.is_dir()
    assert os.listdir(tmp_path) == ["step-3.safetensors"]


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "simplecache::s3://bucket/run"])
def test_a_url_is_refused(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for call in (fsdpkit.save, fsdpkit.save_async, fsdpkit.load, lambda path, model: fsdpkit.export(model, path)):
        with pytest.raises(FsdpkitError, match="is a URL.*local or mounted path"):
            call(url, nn.Linear(1, 1))
    assert main(["export", str(FIXTURE), str(url)]) == 2 and "is a URL" in capsys.readouterr().err
    assert not os.listdir()


def test_none_comes_back(tmp_path):
    fsdpkit.save(tmp_path, nn.Linear(1, 1), None, best=None, scaler=None)
    assert fsdpkit.load(tmp_path, nn.Linear(1, 1), None, scaler=None) == {"best": None, "scaler": None}
