"""Machines that have no overlay: writes are denied, or the command refuses to start."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fsdpkit.simulator.sandbox.denial import landlock, linux, macos
from fsdpkit.simulator.sandbox.sandbox import Unavailable
from tests.simulator.sandbox.files import give, snapshot
from tests.simulator.sandbox.machines import Machine
from tests.simulator.sandbox.test_ways import COMMANDS

pytestmark = pytest.mark.usefixtures("has_landlock")
NO_NAMESPACES, NO_SANDBOX = Machine(namespaces=False), Machine(namespaces=False, landlock=False)
TRAINS = """
import os, torch
open("log.txt", "w").close()
os.system("echo ran > marker")
model = torch.nn.Linear(2, 2).cuda()
model(torch.ones(1, 2).cuda()).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""


@pytest.mark.parametrize("lacking", ["namespaces", "mounting"])
def test_a_denied_write_is_named_and_not_blamed_on_the_script(lacking, run_script, home, user):
    script = "import subprocess; subprocess.run(['touch', 'new'], check=True)"
    said = run_script(Machine(user, **{lacking: False}), script, status=2).stderr
    assert f"Denied: {home}/new." in said and "denied a write that it could not redirect" in said


def test_a_fault_of_the_script_stays_its_own_after_a_denial(run_script):
    script = "import os\nos.system('mkdir -p . && rm -f missing && echo fine; touch new')\n1 / 0"
    done = run_script(NO_NAMESPACES, script, status=1)
    assert done.stdout.startswith("fine") and "missing" not in done.stderr.partition("Denied:")[2].splitlines()[0]


def test_programs_may_do_anything_in_their_temporary_folder_and_write_to_a_log(home):
    line = "cd $TMPDIR; mkdir a; echo echo ran > x; mv x a; chmod +x a/x; touch a/x; a/x >> /dev/stdout 2> /dev/null"
    (home / "train.py").write_text(f"import os; os.system({line!r})")
    redirected = """if True:
        import os, fsdpkit.cli.main
        os.dup2(os.open("log", os.O_CREAT | os.O_WRONLY | os.O_APPEND), 1)
        fsdpkit.cli.main.main()
        """
    assert "Denied" not in NO_NAMESPACES.run("-c", redirected, "simulate", "train.py", cwd=home).stderr
    assert (home / "log").read_text().startswith("ran")


def test_the_first_version_of_landlock_is_enough(home, monkeypatch):
    """It knows nothing of truncating, and lets no file move between folders."""
    monkeypatch.setattr(landlock, "version", lambda: 1)
    (home / "scratch/folder").mkdir(parents=True)
    (precious := home / "precious").write_text("precious")
    before = snapshot(precious)
    program = """if True:
        import ctypes, os
        print(ctypes.CDLL(None).truncate(b"precious", 0), ctypes.CDLL(None).open(b"precious", os.O_TRUNC))
        open("scratch/new", "w").close()
        os.rename("scratch/new", "scratch/folder/new")
        """
    with linux.denial(home / "scratch") as sandbox:
        said = sandbox.spawn([sys.executable, "-c", program], cwd=home, stdout=subprocess.PIPE).communicate()[0]
    assert said == b"-1 -1\n" and snapshot(precious) == before and (home / "scratch/folder/new").exists()
    precious.write_text("the process that opened the sandbox is not in it")


def test_landlock_holds_without_the_referee(home, monkeypatch):
    monkeypatch.setattr(linux.Referee, "judge", lambda *_: None)
    (home / "scratch").mkdir()
    (home / "precious").write_text("precious")
    before = snapshot(home / "precious")
    with linux.denial(home / "scratch") as sandbox:
        line = "echo > precious; mv precious scratch; ln precious scratch; rm precious; mkdir new; echo > scratch/ran"
        sandbox.spawn(["sh", "-c", line], cwd=home, stderr=subprocess.DEVNULL).wait()
    assert snapshot(home / "precious") == before
    assert sorted(path.name for path in home.rglob("*")) == ["precious", "ran", "scratch"]


def test_files_at_the_top_of_shared_memory_are_protected(run_script):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        before = snapshot(file.name)
        run_script(NO_NAMESPACES, f"import os; os.system('echo > {file.name}; rm {file.name}; echo > {file.name}2')")
        assert snapshot(file.name) == before and not Path(f"{file.name}2").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_without_any_sandbox_a_command_refuses(command, home, user):
    (home / "train.py").write_text(TRAINS)
    give(home, user)
    machine = Machine(user, namespaces=False, landlock=False)
    done = machine.run("-m", "fsdpkit", *COMMANDS[command], "train.py", cwd=home, variables={"FSDPKIT_SIMULATION": "."})
    assert done.returncode == 2 and "--allow-real-writes" in done.stderr and "Landlock" in done.stderr
    assert os.listdir(home) == ["train.py"]


@pytest.mark.parametrize(
    "command", ["plan", *(pytest.param(name, marks=pytest.mark.slow) for name in ("simulate", "check"))]
)
def test_the_option_lets_it_start_and_python_is_still_redirected(command, home):
    (home / "train.py").write_text(TRAINS)
    done = NO_SANDBOX.run("-m", "fsdpkit", *COMMANDS[command], "--allow-real-writes", "train.py", cwd=home)
    assert done.returncode == 0 and "There is no sandbox here" in " ".join((done.stdout + done.stderr).split())
    assert sorted(os.listdir(home)) == ["marker", "train.py"]


def test_the_option_gives_up_no_sandbox_that_there_is(run_script):
    said = run_script(Machine(), "import os; os.system('touch new; echo ran')", "--allow-real-writes").stdout
    assert said.startswith("ran")


def test_planning_at_launch_needs_no_sandbox(home):
    (home / "train.py").write_text(TRAINS)
    program = """if True:
        from fsdpkit.planner.search.request import Request, ask, cluster_of
        advice = ask(Request(cluster_of("1"), "train.py", at_launch=True))
        print(advice.verdict, *advice.remarks)
        """
    said = NO_SANDBOX.run("-c", program, cwd=home).stdout
    assert said.startswith("fits") and "There is no sandbox here" in said


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ('shift 4; exec "$@"', "let a write through"),
        ("echo 'sandbox_apply: Operation not permitted' >&2", "sandbox_apply"),
        (None, "No such file"),
    ],
)
def test_a_sandbox_exec_that_does_not_work_is_not_trusted(program, complaint, home, monkeypatch):
    """These stand in for the program of macOS, so they say nothing of whether it accepts our profile."""
    monkeypatch.setattr(macos, "SANDBOX_EXEC", str(fake := home / "sandbox-exec"))
    if program:
        fake.write_text(f"#!/bin/sh\n{program}")
        fake.chmod(0o755)
    (home / "scratch").mkdir()
    with pytest.raises(Unavailable, match=complaint):
        macos.denial(home / "scratch")
