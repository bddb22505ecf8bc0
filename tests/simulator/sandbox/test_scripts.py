"""Ordinary scripts run in each kind of sandbox as they do on disk."""

import subprocess
import sys

import pytest

from tests.simulator.sandbox.files import give, snapshot

# Applies seeded file operations under a folder, and prints each result and the tree that they leave.
WANDER = """
import os, pathlib, random, shutil, sys
os.chdir(sys.argv[1])
for seed in range(40):
    choose = random.Random(seed).choice
    def name():
        return "/".join([f"{seed}", *(choose("abl") for _ in range(choose([1, 1, 2, 2, 3])))])
    def write(path, mode):
        with open(path, mode) as file:
            file.write(mode)
    steps = [
        lambda: write(name(), choose(["w", "a", "x", "r+"])), lambda: pathlib.Path(name()).read_text(),
        lambda: os.remove(name()), lambda: os.rmdir(name()), lambda: shutil.rmtree(name()), lambda: os.mkdir(name()),
        lambda: os.makedirs(name(), exist_ok=True), lambda: os.replace(name(), os.path.abspath(name())),
        lambda: sorted(os.listdir(name())), lambda: bool(shutil.copy(name(), name())), lambda: os.path.isfile(name()),
        lambda: os.truncate(name(), 1), lambda: os.symlink("a", name()), lambda: os.path.islink(name()),
    ]
    for _ in range(25):
        try:
            print(seed, choose(steps)())
        except OSError:
            print(seed, "refused")
for folder, _, files in sorted(os.walk(".")):
    print(folder, [(f, open(p).read() if os.path.isfile(p := f"{folder}/{f}") else None) for f in sorted(files)])
"""


def plant(root):
    for seed in range(40):
        (root / f"{seed}/a/a").mkdir(parents=True)
        for name in ("b", "a/b", "a/a/a"):
            (root / f"{seed}/{name}").write_text(name)
        (root / f"{seed}/l").symlink_to("a")
    return root


@pytest.mark.parametrize("machine", ["root", "user", "landlock"], indirect=True)
def test_random_file_operations_act_as_on_disk(machine, run_script, home, tmp_path):
    expected = subprocess.check_output([sys.executable, "-c", WANDER, plant(tmp_path)], text=True)
    assert run_script(machine, WANDER, "--", plant(home / "files")).stdout.startswith(expected)


@pytest.mark.parametrize("machine", ["landlock", pytest.param("user", marks=pytest.mark.slow)], indirect=True)
def test_libraries_read_back_what_they_wrote(machine, run_script, home):
    for name in ("model.pt", "model.safetensors", "script.pt", "x.npy", "x.bin", "log.txt"):
        (home / name).write_text("precious")
    (home / "helper.py").write_text("")
    script = """
        import logging, os, sqlite3, tarfile, helper, numpy, torch, safetensors.torch as safe
        import huggingface_hub
        import torch.distributed.checkpoint as checkpoint
        x = torch.arange(3.0).cuda()
        torch.save(x, os.path.abspath("model.pt"))
        safe.save_file({"x": x}, "model.safetensors")
        if hasattr(torch.jit, "save"):
            torch.jit.save(torch.jit.script(torch.nn.ReLU()), "script.pt")
            assert torch.jit.load("script.pt")(-x).sum() == 0
        numpy.save("x.npy", x.cpu().numpy())
        numpy.ones(3).tofile("x.bin")
        checkpoint.save({"x": x}, checkpoint_id="run")
        checkpoint.load(loaded := {"x": x * 0}, checkpoint_id="run")
        logging.basicConfig(filename="log.txt")
        sqlite3.connect("runs.db").execute("create table runs (loss)")
        tarfile.open("all.tar", "w").add("model.pt")
        os.makedirs("outputs/1")
        os.chdir("outputs/1")
        os.chdir(os.path.dirname(os.path.dirname(os.getcwd())))
        for back in (torch.load("model.pt", mmap=True), safe.load_file("model.safetensors")["x"], loaded["x"]):
            assert back.tolist() == numpy.load("x.npy").tolist()
        assert os.environ["WANDB_MODE"] == "disabled"
        huggingface_hub.HfApi(endpoint="http://127.0.0.1:1").upload_folder(repo_id="a/b", folder_path="run")
        batches = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=1)  # through /dev/shm
        assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]
        """
    said = run_script(machine, script).stderr
    assert "upload_folder was skipped" in said and "Denied" not in said


@pytest.mark.parametrize("machine", ["landlock"], indirect=True)
def test_arrow_reads_what_python_wrote(machine, run_script, home):
    (home / "data.parquet").write_text("precious")
    script = """
        import pathlib, pyarrow, pyarrow.parquet as parquet
        pathlib.Path("cache.arrow").write_bytes(b"mapped")
        assert pyarrow.memory_map("cache.arrow").read() == pyarrow.input_stream("cache.arrow").read() == b"mapped"
        pyarrow.output_stream("data.parquet").close()
        parquet.write_table(table := pyarrow.table({"x": [1]}), pathlib.Path("data.parquet"))
        assert parquet.read_table("data.parquet") == table
        """
    run_script(machine, script)


@pytest.mark.parametrize("machine", ["root", "user", "landlock"], indirect=True)
def test_ranks_share_their_files_and_semaphores_work(machine, run_script):
    script = """
        import multiprocessing, os, time
        from multiprocessing.shared_memory import SharedMemory
        with multiprocessing.get_context("spawn").Lock():
            SharedMemory(create=True, size=8).unlink()
        open(os.environ["RANK"], "w").close()
        while not (os.path.exists("0") and os.path.exists("1")):
            time.sleep(0.01)
        print("met")
        """
    assert run_script(machine, script, "--ranks", 2, "--timeout", 30).stdout.count("met") == 2


@pytest.mark.parametrize("machine", ["root", "user", "landlock"], indirect=True)
def test_a_rehearsal_within_a_rehearsal_leaves_the_outer_one_alone(machine, run_script):
    """Planning at launch is one, when a script that uses it is simulated."""
    script = """
        import os, pathlib
        from fsdpkit.simulator.hardware import lay_out
        from fsdpkit.simulator.launch import simulate
        from fsdpkit.simulator.settings import Simulation
        os.mkdir("outputs"), os.chdir("outputs")
        pathlib.Path("file").write_text("outer")
        inner = simulate(Simulation(lay_out(None, 1)), ["-c", "open('file', 'w').write('inner'); print('ran')"])
        print(inner.exit_status, pathlib.Path("file").read_text(), "has an overlay:", not inner.sandbox)
        """
    assert run_script(machine, script).stdout.startswith(f"ran\n0 outer has an overlay: {machine.namespaces}")


@pytest.mark.parametrize("machine", ["root", "user", "landlock"], indirect=True)
def test_the_temporary_folder_is_removed_whatever_the_script_leaves_in_it(machine, home):
    (home / "tmp").mkdir()
    (precious := home / "tmp/precious").write_text("precious")
    (home / "train.py").write_text(
        "import os, tempfile\n"
        "open('tmp/precious', 'w').close()\n"
        f"os.symlink({str(precious)!r}, (folder := tempfile.mkdtemp()) + '/link')\n"
        "os.chmod(folder, 0)"
    )
    give(home, machine.user)
    before = snapshot(precious)
    done = machine.run("-m", "fsdpkit", "simulate", "train.py", cwd=home, variables={"TMPDIR": str(home / "tmp")})
    assert done.returncode == 0, done.stderr
    assert list((home / "tmp").iterdir()) == [precious] and snapshot(precious) == before
