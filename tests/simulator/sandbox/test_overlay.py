"""The overlay in the places where a user namespace makes it hard: others' files, and folders with mounts in them."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from tests.simulator.sandbox.files import give
from tests.simulator.sandbox.machines import PROJECT_GROUP, USER, Machine

pytestmark = pytest.mark.usefixtures("root", "user_namespaces")
AS_USER = Machine(USER)


def shared_project(folder):
    """As on a cluster: a colleague's files that a group may write to, under folders that belong to root."""
    (folder / "runs/old").mkdir(parents=True)
    for name in ("best.pt", "log.txt", "runs/old/best.pt"):
        (folder / name).write_text("precious")
    give(folder, USER + 1, PROJECT_GROUP)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o2775 if path.is_dir() else 0o664)
    return folder


def test_any_program_can_change_a_groups_files_where_the_script_starts(run_script, home):
    script = "import os; os.system('echo new >> log.txt && mv best.pt runs/old/ && cat log.txt && ls . runs/old')"
    said = run_script(AS_USER, script, cwd=shared_project(home / "groups/vision"), gives=False).stdout
    assert said.split()[:6] == ["preciousnew", ".:", "log.txt", "runs", "runs/old:", "best.pt"]


def test_python_can_change_a_groups_files_anywhere_and_gains_no_rights(run_script, home):
    far = shared_project(home / "groups/vision")
    script = f"""
        import os, shutil
        os.listdir({str(far / "runs/old")!r})  # the kernel now remembers these folders without their copies
        with open({str(far / "log.txt")!r}, "a") as log:
            log.write(" and new")
        os.chdir({str(far)!r})
        os.replace("best.pt", "last.pt")
        shutil.rmtree("runs")
        print(open("log.txt").read(), sorted(os.listdir()), os.access("..", os.W_OK))
        """
    said = run_script(AS_USER, script, cwd="/", gives=False).stdout
    assert said.startswith("precious and new ['last.pt', 'log.txt'] False")


def test_a_write_that_the_overlay_cannot_take_is_not_blamed_on_the_script(run_script, home):
    far = shared_project(home / "groups/vision")
    script = f"""
        import ctypes, os
        assert ctypes.CDLL(None, use_errno=True).mkdir({bytes(far / "new")!r}, 0o777)
        raise RuntimeError(os.strerror(ctypes.get_errno()))
        """
    assert "of another user or group" in run_script(AS_USER, script, cwd="/", gives=False, status=2).stderr


@pytest.mark.parametrize("machine", [AS_USER, Machine(), Machine(root_may_mount=False)], ids=["user", "root", "docker"])
def test_everything_beside_a_mount_point_can_be_changed(machine, run_script, home):
    for name in ("disk", "data", "checkpoints", "logs", *(f"run{number}" for number in range(150))):
        (home / name).mkdir()
    for name in ("disk/sample", "checkpoints/0.pt", "small.pt", "large.pt", "settings", "mounted"):
        (home / name).write_text(name)
    os.truncate(home / "large.pt", 65 * 2**20)
    for name in ("logs", "run149"):  # among so many, old folders get their overlay only when Python asks
        os.utime(home / name, (0, 0))
    give(home, USER)
    home.chmod(0o700)  # root in a container must still get in
    mounts = ((f"{home}/disk", f"{home}/data"), (f"{home}/settings", f"{home}/mounted"))
    script = """
        import os, shutil
        os.system("for name in small.pt data/sample mounted; do echo ' and new' >> $name; cat $name; done")
        print(open("large.pt").read(8))
        open("large.pt", "w").write("new")
        os.replace("large.pt", "run149/best.pt")
        shutil.rmtree("logs")
        os.rename("checkpoints", "logs")
        print(open("run149/best.pt").read(), os.listdir("logs"), os.path.exists("checkpoints"), os.getuid())
        """
    said = run_script(replace(machine, mounts=mounts), script).stdout.splitlines()
    assert said[:3] == ["small.pt and new", "disk/sample and new", "settings and new"]
    assert said[3:5] == ["large.pt", f"new ['0.pt'] False {machine.user or 0}"]


def test_devices_work_and_cannot_be_added_to(run_script):
    script = """
        import os
        open("/dev/null", "w").write("x"), os.openpty()
        print("by name", file=open("/dev/stdout", "w"), flush=True)
        print(os.access("/dev", os.W_OK), os.access("/sys/kernel", os.W_OK))
        """
    assert run_script(Machine(), script).stdout.startswith("by name\nFalse False")


def test_a_killed_command_leaves_no_temporary_folder(home):
    (home / "tmp").mkdir()
    (home / "train.py").write_text("import time\nopen('new', 'w').close()\nprint()\ntime.sleep(100)")
    command, variables = [sys.executable, "-m", "fsdpkit", "simulate", "train.py"], {"TMPDIR": str(home / "tmp")}
    with subprocess.Popen(command, cwd=home, env=os.environ | variables, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        assert os.listdir(home / "tmp")
        supervisor.kill()
    deadline = time.monotonic() + 20
    while os.listdir(home / "tmp") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert sorted(path.name for path in home.rglob("*")) == ["tmp", "train.py"]
