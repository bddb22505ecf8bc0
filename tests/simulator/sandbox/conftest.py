import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from fsdpkit.simulator.sandbox.denial import landlock
from tests.simulator.sandbox.files import give, snapshot
from tests.simulator.sandbox.machines import USER, Machine

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def home():
    """A folder that another user can reach, which pytest's own are not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def can_mount():
    return Machine(mounts=(("/dev/null", "/dev/null"),)).run("-c", "", cwd="/").returncode == 0


@pytest.fixture
def user(can_mount):
    """The id of a user who is not root, or None if that is who runs the tests."""
    if os.geteuid() == 0 and not can_mount:
        pytest.skip("root may not mount here, which it needs to show Python to another user")
    return USER if os.geteuid() == 0 else None


@pytest.fixture
def root(can_mount):
    if not can_mount:
        pytest.skip("needs a root that may mount")


@pytest.fixture(scope="session")
def user_namespaces():
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this machine has no user namespaces")


@pytest.fixture(scope="session")
def has_landlock():
    try:
        landlock.version()
    except OSError:
        pytest.skip("this kernel has no Landlock")


@pytest.fixture
def machine(request):
    """For a test that is parametrized indirectly, with the names below."""
    if request.param == "root":
        request.getfixturevalue("root")
        return Machine()
    request.getfixturevalue({"user": "user_namespaces", "landlock": "has_landlock"}[request.param])
    return Machine(request.getfixturevalue("user"), namespaces=request.param == "user")


@pytest.fixture
def run_script(home):
    """Simulates a script that lies in `home`, and fails if anything there changes."""

    def run(machine, text, *options, status=0, cwd=home, variables=None, gives=True):
        (script := home / "train.py").write_text(textwrap.dedent(text))
        give(home, gives and machine.user)
        before = snapshot(home)
        done = machine.run("-m", "fsdpkit", "simulate", script, *options, cwd=cwd, variables=variables)
        assert done.returncode == status, done.stderr
        assert snapshot(home) == before
        return done

    return run
