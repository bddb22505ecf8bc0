"""Make this Python a simulated process. torch is changed only if, and when, the script imports it."""

import os
import sys
from importlib import import_module
from typing import Any

from fsdpkit.simulator.process import ending, link, trackers, triton_kernels
from fsdpkit.simulator.process.failures import Unmodelled
from fsdpkit.simulator.process.patching import when_imported
from fsdpkit.simulator.sandbox.overlay.requests import SOCKET_FILE


def _install_gpus(torch: Any) -> None:
    try:
        import_module("fsdpkit.simulator.cuda.install").install()
    except Exception as error:
        raise Unmodelled(f"The simulator does not work with torch {torch.__version__}: {error!r}") from error


def _install_files() -> None:
    """The user's files are safe before this runs. It only helps the script's own writes to succeed."""
    if link.SIMULATION.redirects_files:
        import_module("fsdpkit.simulator.sandbox.redirect.install").install()
    elif os.path.exists(os.path.join(link.SCRATCH, SOCKET_FILE)):  # the keeper listens only if its view has limits
        import_module("fsdpkit.simulator.sandbox.overlay.assist").install()


def boot() -> None:
    link.die_with_the_supervisor()
    _install_files()
    trackers.install()
    triton_kernels.install()
    ending.install()
    when_imported("torch", _install_gpus)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sys.excepthook":  # heard whichever library has taken the hook itself
            ending.on_uncaught(arguments[2])

    sys.addaudithook(audit)
