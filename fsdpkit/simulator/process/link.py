"""A simulated process's line to the supervisor."""

import os
import pickle
import signal
import socket
import threading
from multiprocessing.connection import Client, Connection
from typing import Any

from fsdpkit.simulator.outcome import Clue
from fsdpkit.simulator.process.sites import user_site
from fsdpkit.simulator.settings import SCRATCH_VARIABLE, SETTINGS_FILE, SOCKET_FILE, Simulation

SCRATCH = os.environ[SCRATCH_VARIABLE]
with open(os.path.join(SCRATCH, SETTINGS_FILE), "rb") as _file:
    SIMULATION: Simulation = pickle.load(_file)

_ADDRESS = os.path.join(SCRATCH, SOCKET_FILE)
_thread = threading.local()
_noted: set[Clue] = set()


def _connection() -> Connection:
    """Each thread has its own, so that one can wait in a collective while another talks."""
    if getattr(_thread, "pid", None) != os.getpid():  # a forked child must not share its parent's
        _thread.connection, _thread.pid = Client(_ADDRESS, "AF_UNIX"), os.getpid()
    return _thread.connection


def tell(name: str, *arguments: Any) -> None:
    _connection().send((name, *arguments))


def ask(name: str, *arguments: Any) -> Any:
    tell(name, *arguments)
    return _connection().recv()


def note(text: str) -> None:
    """Say, once for each of the user's lines, that something was guessed or not modelled."""
    if (clue := Clue(text, user_site())) not in _noted:
        _noted.add(clue)
        tell("note", clue)


def die_with_the_supervisor() -> None:
    """Covers a supervisor that is killed outright, and so cannot clean up."""
    line = socket.socket(socket.AF_UNIX)
    line.connect(_ADDRESS)

    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, args=(line.detach(),), daemon=True, name="fsdpkit-watch").start()
