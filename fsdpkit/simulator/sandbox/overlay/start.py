"""Start the process that keeps a rehearsal's overlay, and start the script's processes inside it."""

import contextlib
import marshal
import os
import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsdpkit
from fsdpkit.simulator.sandbox.sandbox import Protection, Sandbox, Unavailable

_MOST_SECONDS = 20  # a network file system whose server is gone may never answer
# Our own two programs run before the sandbox is closed. With these options they start in milliseconds, and neither
# the environment nor an installed package has a say in them.
_BARE_PYTHON = [sys.executable, "-I", "-S", *(["-B"] if sys.dont_write_bytecode else [])]
_KEEPER = f"import sys; sys.path.append(sys.argv.pop(1)); from {__package__}.keeper import main; main(*sys.argv[1:])"


@contextlib.contextmanager
def overlay(scratch: Path, folder: str, arguments: Sequence[str]) -> Iterator[Sandbox]:
    """All processes share one view, so that each rank reads what the others write."""
    if sys.platform != "linux":
        raise Unavailable("only Linux has one")
    installed_in = os.path.dirname(os.path.dirname(fsdpkit.__file__))
    with subprocess.Popen(
        [*_BARE_PYTHON, "-c", _KEEPER, installed_in, str(scratch), *arguments],
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as keeper:

        def spawn(command: Sequence[str], cwd: str, **options: Any) -> "subprocess.Popen[bytes]":
            enter = [*_BARE_PYTHON, str(Path(__file__).with_name("enter.py")), str(keeper.pid), cwd]
            return subprocess.Popen([*enter, *command], **options)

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
