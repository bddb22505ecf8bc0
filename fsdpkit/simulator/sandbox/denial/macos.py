"""Deny writes on macOS, by running each process under the system's `sandbox-exec`."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsdpkit.simulator.sandbox.sandbox import Protection, Sandbox, Unavailable

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
# The last rule that matches decides. The folder is a parameter, so that no character of its name is read as a rule.
_PROFILE = """
(version 1)
(allow default)
(deny file-write* file-link)
(allow file-write* file-link (subpath (param "SCRATCH")))
(allow file-write-data (subpath "/dev"))
"""
_TRIAL = 'echo > "$1"; echo > "$2"'


def denial(scratch: Path) -> Sandbox:
    def spawn(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        return subprocess.Popen([SANDBOX_EXEC, "-p", _PROFILE, "-D", f"SCRATCH={scratch}", *command], **options)

    # Apple has deprecated the program, and it does not work inside another sandbox, so it is tried out first.
    inside, outside = scratch / "trial", scratch.parent / "trial"
    try:
        trial = spawn(["/bin/sh", "-c", _TRIAL, "sh", str(inside), str(outside)], stderr=subprocess.PIPE)
    except OSError as error:
        raise Unavailable(f"{SANDBOX_EXEC}: {error.strerror}") from None
    complaint = trial.communicate()[1].decode(errors="replace").strip()
    if outside.exists():
        raise Unavailable("sandbox-exec let a write through")
    if not inside.exists():
        raise Unavailable(f"sandbox-exec failed: {complaint}")
    return Sandbox(Protection.DENIAL, spawn)
