"""What outlasts a rehearsal: finished downloads and libraries' bytecode, and nothing else."""

import os
import sys
import textwrap

import pytest

from tests.simulator.sandbox.files import give

each_machine = pytest.mark.parametrize("machine", ["root", "user", "landlock"], indirect=True)
WRITES_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}


def simulate(machine, home, script, **variables):
    (home / "train.py").write_text(textwrap.dedent(script))
    give(home, machine.user)
    done = machine.run("-m", "fsdpkit", "simulate", "train.py", cwd=home, variables=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if not path.is_dir()}


@each_machine
def test_a_cache_gains_finished_downloads_and_nothing_else(machine, home):
    old = {"models--a--b/blobs/old": "old", "models--a--b/refs/main": "old", "checkpoints/old.pt": "old", "own": "old"}
    for name, text in old.items():
        (path := home / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    script = """
        import os, pathlib, time
        os.chdir("hub")
        os.remove("models--a--b/blobs/old")
        os.makedirs("models--a--b/snapshots/1")
        for name in ("blobs/new", "blobs/spoilt", "blobs/half.incomplete", "refs/main", "snapshots/1/trained.pt"):
            pathlib.Path("models--a--b", name).write_text("new")
        for name in ("own", "trained.pt", "checkpoints/old.pt", "checkpoints/new.pt", "checkpoints/half.partial"):
            pathlib.Path(name).write_text("new")
        for name in ("new", "spoilt"):
            os.symlink(f"../../blobs/{name}", f"models--a--b/snapshots/1/{name}.bin")
        time.sleep(0.05)
        pathlib.Path("models--a--b/snapshots/1/spoilt.bin").write_text("trained")
        """
    simulate(machine, home, script, HF_HUB_CACHE="hub", TORCH_HOME=str(home))
    added = ("models--a--b/blobs/new", "models--a--b/snapshots/1/new.bin", "checkpoints/new.pt")
    assert files(home / "hub") == old | dict.fromkeys(added, "new")


@pytest.mark.download
@pytest.mark.parametrize("machine", ["user", "landlock"], indirect=True)
def test_a_real_download_is_read_from_rust_at_once_and_is_there_afterwards(machine, home):
    script = """
        import huggingface_hub, tokenizers
        path = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
        print(tokenizers.Tokenizer.from_file(path).get_vocab_size())
        """
    assert simulate(machine, home, script, HF_HOME=str(home / "cache")).startswith("50257")
    assert simulate(machine, home, script, HF_HOME=str(home / "cache"), HF_HUB_OFFLINE="1").startswith("50257")


@each_machine
def test_bytecode_is_kept_for_libraries_only(machine, home):
    (library := home / "site-packages").mkdir()
    for path in (library / "installed.py", home / "own.py"):
        path.write_text("")
    simulate(machine, home, "import installed, own", PYTHONPATH=str(library), **WRITES_BYTECODE)
    assert list(home.rglob("*.pyc")) == [library / f"__pycache__/installed.{sys.implementation.cache_tag}.pyc"]


@pytest.mark.parametrize("machine", ["user", "landlock"], indirect=True)
def test_a_new_bytecode_prefix_is_filled_and_opens_no_hole(machine, home):
    (prefix := home / "prefix").mkdir()
    (precious := prefix / "precious").write_text("precious")
    give(home, machine.user)
    script = "import colorsys, os; open('prefix/precious', 'w').close(); os.system('touch prefix/new')"
    simulate(machine, home, script, PYTHONPYCACHEPREFIX=str(prefix), **WRITES_BYTECODE)
    assert list(prefix.rglob("colorsys.*.pyc")) and not list(prefix.rglob("train.*"))
    assert precious.read_text() == "precious" and not os.path.exists(prefix / "new")


@pytest.mark.slow
@each_machine
def test_torch_is_imported_with_an_empty_bytecode_prefix(machine, home):
    (prefix := home / "prefix").mkdir()
    script = "import torch; print(torch.ones(1).cuda().device)"
    assert simulate(machine, home, script, PYTHONPYCACHEPREFIX=str(prefix), **WRITES_BYTECODE).startswith("cuda:0")
    assert list(prefix.rglob("torch/serialization.*.pyc"))
