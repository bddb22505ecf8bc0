"""What a simulation found, as plain data that travels from its processes to the supervisor."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from fsdpkit.simulator.hardware import Gpu


class Site(NamedTuple):
    """A line of the user's own code."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class Cause(Enum):
    DEVICE = "device"
    DTYPE = "dtype"
    MEMORY = "memory"
    COLLECTIVE = "collective"
    SCRIPT = "script"  # any other error
    UNKNOWN = "unknown"  # the simulator's own limit: not the user's fault


class Use(Enum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"


@dataclass(frozen=True)
class Clue:
    """Where an offending tensor got its device or dtype, or where a rank waits."""

    text: str
    site: Site | None

    def __str__(self) -> str:
        return f"{self.text} at {self.site}" if self.site else self.text


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    stack: tuple[Site, ...] = ()  # innermost last
    clues: tuple[Clue, ...] = ()
    rank: int | None = None
    traceback: str = ""


@dataclass(frozen=True)
class Usage:
    """One GPU's peak."""

    number: int  # counted over all machines
    gpu: Gpu
    peak_allocated: int = 0
    peak_reserved: int = 0
    uses: dict[Use, int] = field(default_factory=dict)
    site: Site | None = None
    processes: int = 0


@dataclass(frozen=True)
class Outcome:
    usages: tuple[Usage, ...]
    failure: Failure | None = None
    notes: tuple[Clue, ...] = ()  # guesses, and what was not modelled
    steps: int = 0
    stopped: bool = False  # by the limit on steps
    timed_out: bool = False
    observations: tuple[Any, ...] = ()  # what the observer sent
    sandbox: str = ""  # how files were protected and what was denied, if there was no overlay

    @property
    def exit_status(self) -> int:
        if self.failure is None:
            return 2 if self.timed_out else 0
        return 2 if self.failure.cause is Cause.UNKNOWN else 1
