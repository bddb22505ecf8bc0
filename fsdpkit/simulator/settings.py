"""What to simulate. The supervisor stores it in the scratch folder, where every process finds it."""

import os
import sys
from dataclasses import dataclass

from fsdpkit.errors import FsdpkitError
from fsdpkit.simulator.hardware import Cluster

SCRATCH_VARIABLE = "FSDPKIT_SIMULATION"
SETTINGS_FILE = "settings"
SOCKET_FILE = "socket"
# Where redirected writes go. Both mirror absolute paths.
FILES_FOLDER, BYTECODE_FOLDER = "files", "bytecode"
_RANKS_THAT_STAND_FOR_ALL = 2  # the first is special in most scripts; the second shows what the others do


def is_simulated() -> bool:
    """Whether this process is part of a simulation. The variable alone does not say so: a shell may have it set."""
    return "fsdpkit.simulator.process.boot" in sys.modules


@dataclass(frozen=True)
class Simulation:
    cluster: Cluster
    shapes_only: bool = False
    steps: int | None = None  # optimizer steps after which to stop
    timeout: float | None = None
    quiet: bool = False  # drop the script's own output
    alone: bool = False  # one process stands for any number of ranks, and a full GPU is overdrawn, not refused
    hides_triton: bool = False  # as if it were not installed
    observer: str | None = None  # a module whose `observe()` each process calls once torch is imported
    allow_real_writes: bool = False  # start even where the operating system cannot protect the user's files
    redirects_files: bool = False  # set by the launcher where there is no overlay

    def __post_init__(self) -> None:
        if os.name != "posix":
            raise FsdpkitError("Virtual GPUs need Linux or macOS. On Windows, use WSL.")

    @property
    def running_ranks(self) -> int:
        """How many of the launcher's ranks get a process. The last of them stands in for the rest."""
        return min(self.cluster.ranks, _RANKS_THAT_STAND_FOR_ALL) if self.shapes_only else self.cluster.ranks

    def runs(self, rank: int) -> bool:
        return rank == 0 if self.alone else not self.running_ranks <= rank < self.cluster.ranks
