"""Keep the trial steps of a search at launch from reaching the world: they start no program and call no server.

The simulator's sandbox guards files. But a step that posts a metric, or runs a command, would do so a few times more
than the script asked for, and the user did not ask for a rehearsal at all.
"""

import errno
import os
import subprocess
import sys
import traceback
from typing import Any

from fsdpkit.simulator.settings import SCRATCH_VARIABLE

_DOES_NOTHING = ":"  # in a shell
_KEPT_OPTIONS = ("stdin", "stdout", "stderr", "text", "universal_newlines", "encoding", "errors")


def mute() -> None:
    """For good, so call it only in the search's own process. Commands seem to succeed, and connections fail."""
    system, start = os.system, subprocess.Popen.__init__

    def start_nothing(process: Any, *args: Any, **options: Any) -> None:
        if _is_importing():
            return start(process, *args, **options)
        return start(process, _DOES_NOTHING, shell=True, **{k: options[k] for k in _KEPT_OPTIONS if k in options})

    os.system = lambda command: system(command) if _is_importing() else 0
    subprocess.Popen.__init__ = start_nothing  # type: ignore[method-assign,assignment]
    sys.addaudithook(_refuse_the_rest)


def _refuse_the_rest(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        address = arguments[1]  # None on a socket that is connected already
        is_the_simulators = isinstance(address, str) and address.startswith(os.environ[SCRATCH_VARIABLE])
        if address is not None and not is_the_simulators:
            raise OSError(errno.ENETUNREACH, f"Planning at launch lets no step connect to {address}")
    elif event in ("os.exec", "os.posix_spawn") and arguments[1][-1] != _DOES_NOTHING and not _is_importing():
        raise PermissionError(errno.EACCES, f"Planning at launch lets no step run {arguments[0]}")


def _is_importing() -> bool:
    """Libraries ask other programs about the machine as they are imported, and need the answers."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in frames)
