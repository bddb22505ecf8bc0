"""However a script writes, under each command and in each kind of sandbox, no real file changes."""

import json
import os
import socket
import tempfile
from pathlib import Path

import pytest

from tests.simulator.sandbox import writers
from tests.simulator.sandbox.files import give, snapshot
from tests.simulator.sandbox.machines import Machine

COMMANDS = {
    "simulate": ["simulate"],
    "check": ["check", "--run"],
    "plan": ["plan", "--gpus", "1", "--parallelism", "replicate"],
}
# Each of these names a place where some library expects to write, or changes how Python or fsdpkit start.
VARIABLES = (
    *("HOME", "HF_HOME", "HF_HUB_CACHE", "HF_MODULES_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"),
    *("TORCH_EXTENSIONS_DIR", "PYTHONUSERBASE", "FSDPKIT_SIMULATION"),
)


def plant(places):
    for number in range(len(writers.WAYS)):
        writers.plant(Path(places[number % len(places)], str(number)))


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """What each way really does."""
    plant([folder := tmp_path_factory.mktemp("real")])
    untouched = writers.look(folder / "0")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        results = writers.change_everything([folder])
    assert len(results) >= 30 and all(not error and seen != untouched for error, seen in results.values())
    return results


@pytest.fixture
def rehearse(home, can_mount):
    """Runs the writers in the current folder, on a mount within it, beside it, and on another file system."""

    def run(command, **machine):
        project, disk, beside = (home / name for name in ("my project, 1:2", "disk", "beside"))
        mounts = ((str(disk), str(project / "data")),) if can_mount else ()
        (project / "data").mkdir(parents=True)
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line,
        ):
            plant([project, disk if mounts else project / "data", beside, memory])
            (script := project / "train.py").write_text(Path(writers.__file__).read_text())
            line.bind(address := str(home / "socket"))
            for folder in (home, Path(memory)):
                give(folder, machine.get("user"))
            before = snapshot(home, memory)
            words = [*COMMANDS[command], script, "--", address, project, project / "data", beside, memory]
            variables = dict.fromkeys(VARIABLES, str(project))
            done = Machine(mounts=mounts, **machine).run("-m", "fsdpkit", *words, cwd=project, variables=variables)
            assert done.returncode == 0, done.stderr
            assert snapshot(home, memory) == before
            return json.loads(line.recv(2**20, socket.MSG_DONTWAIT)), done.stdout + done.stderr

    return run


def each_command(always):
    return pytest.mark.parametrize(
        "command", [pytest.param(name, marks=() if name in always else pytest.mark.slow) for name in COMMANDS]
    )


@each_command(always=COMMANDS)
def test_a_user_reads_every_change_back_from_the_overlay(command, rehearse, on_disk, user, user_namespaces):
    results, said = rehearse(command, user=user)
    assert results == on_disk and "overlay" not in said


@each_command(always=["simulate"])
def test_root_reads_every_change_back_from_the_overlay(command, rehearse, on_disk, root):
    assert rehearse(command)[0] == on_disk


@pytest.mark.usefixtures("has_landlock")
@each_command(always=["check"])
@pytest.mark.parametrize("who", ["user", pytest.param("root", marks=pytest.mark.slow)])
def test_without_namespaces_python_is_redirected_and_the_rest_denied(command, who, rehearse, on_disk, request):
    results, said = rehearse(command, user=request.getfixturevalue(who), namespaces=False)
    assert {name: results[name] for name in writers.FROM_PYTHON} == {n: on_disk[n] for n in writers.FROM_PYTHON}
    assert [name for name in writers.FROM_ELSEWHERE if not results[name][0]] == []
    assert "user namespaces are not allowed" in (said := " ".join(said.split())) and f"Denied: {os.sep}" in said
