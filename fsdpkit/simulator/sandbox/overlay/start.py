"""Start the process that keeps a rehearsal's overlay, and start the script's processes inside it."""

import contextlib
import marshal
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsdpkit
from fsdpkit.simulator.sandbox.sandbox import Protection, Sandbox, Unavailable

_MOST_SECONDS = 20  # a network file system whose server is gone may never answer
# The keeper runs before the sandbox is closed. With these options it starts in milliseconds, and neither the
# environment nor an installed package has a say in it.
_BARE_PYTHON = [sys.executable, "-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
# An empty module stands for our top package, whose own imports would take as long as the keeper's work.
_KEEPER = f"""
import sys
sys.modules["fsdpkit"] = package = type(sys)("fsdpkit")
package.__path__ = [sys.argv[1]]
from {__package__}.keeper import main
main(*sys.argv[2:])
"""


@contextlib.contextmanager
def overlay(scratch: Path, folder: str, arguments: Sequence[str]) -> Iterator[Sandbox]:
    """All processes share one view, so that each rank reads what the others write."""
    if sys.platform != "linux":
        raise Unavailable("only Linux has one")
    # Only a process with one thread may join a user namespace, and this one may be a training run with many.
    if not (nsenter := shutil.which("nsenter", path=os.defpath) or shutil.which("nsenter")):
        raise Unavailable("nsenter, of util-linux, is not installed")
    with subprocess.Popen(
        [*_BARE_PYTHON, "-c", _KEEPER, os.path.dirname(fsdpkit.__file__), str(scratch), *arguments],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as keeper:

        def spawn(command: Sequence[str], cwd: str, **options: Any) -> "subprocess.Popen[bytes]":
            # The keeper's current folder is the root of the view.
            enter = [nsenter, f"-t{keeper.pid}", "-m", f"-w/proc/{keeper.pid}/cwd{cwd}"]
            if not os.path.samefile(f"/proc/{keeper.pid}/ns/user", "/proc/self/ns/user"):
                enter += ["-U", "--preserve-credentials"]
            return subprocess.Popen([*enter, "--", *command], **options)

        try:
            yield Sandbox(Protection.OVERLAY, spawn, _changes(keeper))
        finally:
            keeper.kill()


def _changes(keeper: "subprocess.Popen[bytes]") -> list[tuple[str, str]]:
    assert keeper.stdout
    answered = select.poll()
    answered.register(keeper.stdout, select.POLLIN)
    if not answered.poll(_MOST_SECONDS * 1000):
        raise Unavailable(f"a file system did not answer in {_MOST_SECONDS} seconds")
    try:
        answer = marshal.load(keeper.stdout)
    except EOFError:
        raise Unavailable(f"its process ended with status {keeper.wait()}") from None
    if isinstance(answer, str):
        raise Unavailable(answer)
    # The changes may be on a tmpfs that is mounted only in the keeper's namespace.
    return [(real, f"/proc/{keeper.pid}/root{upper}") for real, upper in answer]
