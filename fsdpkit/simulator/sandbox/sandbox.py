"""What every kind of sandbox offers the launcher."""

import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum


class Protection(Enum):
    """See [Note: Three kinds of sandbox]."""

    OVERLAY = "overlay"
    DENIAL = "denial"
    NONE = "none"


class Unavailable(Exception):
    """This machine does not allow a kind of sandbox. The message says what it refused."""


@dataclass(frozen=True)
class Sandbox:
    protection: Protection
    spawn: Callable[..., "subprocess.Popen[bytes]"] = subprocess.Popen  # starts a process inside; `cwd` must be given
    changes: Sequence[tuple[str, str]] = ()  # pairs of a real folder and the folder that takes what is written to it
    denied: Sequence[str] = ()  # grows by each path whose change is refused, if the kernel tells us
    why_no_overlay: str = ""
