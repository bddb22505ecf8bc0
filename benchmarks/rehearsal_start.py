"""Time how long `fsdpkit simulate` takes to start a script, beside the release that had no sandbox.

Usage: python benchmarks/rehearsal_start.py [REVISION]
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
RELEASE = "7eec8f0"  # 0.1.0
ROUNDS = 31
# It prints the time at its first line, and when it has a tensor on a GPU.
SCRIPT = "import time; print(time.time())\nimport torch; torch.ones(1).cuda(); print(time.time())\n"
MOMENTS = ("First line", "First tensor on a GPU", "End of the command")


def start(code: Path, script: Path) -> list[float]:
    """Seconds from the command to each of the moments."""
    environment = os.environ | {"PYTHONPATH": str(code)}
    command, began = [sys.executable, "-m", "fsdpkit", "simulate", script], time.time()
    said = subprocess.run(command, cwd=script.parent, env=environment, capture_output=True, text=True, check=True)
    return [moment - began for moment in (*map(float, said.stdout.split()[:2]), time.time())]


def compare(folder: Path) -> None:
    """Prints a row's cells. The two take turns at going first, after a round that warms the caches."""
    seconds: dict[str, list[list[float]]] = {"released": [], "current": []}
    for number in range(ROUNDS + 1):
        for name in sorted(seconds, reverse=bool(number % 2)):
            seconds[name].append(start(folder / name, folder / "project/train.py"))
    released, current = ([statistics.median(each) for each in zip(*runs[1:], strict=True)] for runs in seconds.values())
    print(" | ".join(f"{1000 * old:.0f} / {1000 * new:.0f}" for old, new in zip(released, current, strict=True)))


def main(revision: str = RELEASE) -> None:
    sys.path.insert(0, str(REPOSITORY))
    from tests.simulator.sandbox.machines import USER, Machine

    user = USER if os.geteuid() == 0 else None
    machines = {"Overlay, as root": Machine()} if user else {}
    machines |= {"Overlay, as a user": Machine(user), "Landlock, as a user": Machine(user, namespaces=False)}
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary)).chmod(0o755)
        for name in ("released", "project"):
            (folder / name).mkdir()
        archive = subprocess.check_output(["git", "archive", revision, "fsdpkit"], cwd=REPOSITORY)
        subprocess.run(["tar", "x"], input=archive, cwd=folder / "released", check=True)
        shutil.copytree(REPOSITORY / "fsdpkit", folder / "current/fsdpkit", ignore=shutil.ignore_patterns("*.pyc"))
        compileall.compile_dir(folder, quiet=1)  # as pip does
        (folder / "project/train.py").write_text(SCRIPT)
        print(f"Milliseconds, {revision} / this checkout: medians of {ROUNDS} alternating runs.\n")
        print(f"| Sandbox | {' | '.join(MOMENTS)} |\n|---|--:|--:|--:|")
        for name, machine in machines.items():
            done = machine.run(Path(__file__).resolve(), "--compare", folder, cwd=folder, timeout=None)
            if done.returncode:
                sys.exit(done.stderr)
            print(f"| {name} | {done.stdout.strip()} |", flush=True)


if __name__ == "__main__":
    compare(Path(sys.argv[2])) if sys.argv[1:2] == ["--compare"] else main(*sys.argv[1:])
