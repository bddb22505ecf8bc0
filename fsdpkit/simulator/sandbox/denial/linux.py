"""Deny writes on Linux, with Landlock and a referee. See [Note: Why Landlock is not enough].

Landlock and seccomp bind a thread, for good, and the processes that it starts. So one thread takes them on and does
nothing but start the script's processes, and the rest of this process, which may be a training run, stays free.
"""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fsdpkit.simulator.sandbox.denial import landlock, seccomp
from fsdpkit.simulator.sandbox.denial.referee import Referee
from fsdpkit.simulator.sandbox.sandbox import Protection, Sandbox, Unavailable


@contextlib.contextmanager
def denial(scratch: Path) -> Iterator[Sandbox]:
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="fsdpkit-confined") as confined:
        try:
            version = landlock.version()
            confined.submit(landlock.restrict, os.fspath(scratch), version).result()
            listener = confined.submit(seccomp.hold_changes).result()
        except OSError as error:
            raise Unavailable(error.strerror) from None
        referee = Referee(os.fspath(scratch), version)
        threading.Thread(target=seccomp.answer_calls, args=(listener, referee.judge), daemon=True).start()

        def spawn(*arguments: Any, **options: Any) -> "subprocess.Popen[bytes]":
            return confined.submit(lambda: subprocess.Popen(*arguments, **options)).result()

        yield Sandbox(Protection.DENIAL, spawn, denied=referee.denied)
