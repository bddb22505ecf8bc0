"""Start a simulation's processes, watch them, and leave none behind."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdpkit.errors import FsdpkitError
from fsdpkit.simulator.outcome import Cause, Clue, Failure, Outcome
from fsdpkit.simulator.sandbox.caches import keep_downloads
from fsdpkit.simulator.sandbox.choice import explained, sandboxed, variables
from fsdpkit.simulator.sandbox.sandbox import Protection, Sandbox
from fsdpkit.simulator.sandbox.scratch import temporary_folder
from fsdpkit.simulator.settings import SCRATCH_VARIABLE, SETTINGS_FILE, SOCKET_FILE, Simulation
from fsdpkit.simulator.supervisor import Supervisor

if TYPE_CHECKING:
    import psutil

_TICK_SECONDS = 0.02
# How long no process may compute before a rank that has not joined is given up on.
_IDLE_SECONDS = 15
# What the user's shell says about real GPUs and launchers does not hold for virtual ones.
_NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK")
_IN_TRITON = re.compile(r'File "[^"]*/triton/')
WITHOUT_TRITON = "Triton was hidden, so libraries took their other path, which may need more memory."


def simulate(simulation: Simulation, python_arguments: Sequence[str]) -> Outcome:
    """Run `python ARGUMENTS` on virtual GPUs, to its end."""

    def run(simulation: Simulation) -> Outcome:
        with started(simulation, python_arguments) as job:
            deadline = time.monotonic() + (simulation.timeout or float("inf"))
            while not job.is_over():
                if time.monotonic() > deadline:
                    return job.outcome(timed_out=True)
            return job.outcome()

    return without_triton_if_need_be(run, simulation)


def without_triton_if_need_be(run: Callable[[Simulation], Outcome], simulation: Simulation) -> Outcome:
    """Many libraries launch Triton kernels only where it is installed. Hiding it from the start would break others."""
    first = run(simulation)
    if not (first.failure and _IN_TRITON.search(first.failure.traceback)):
        return first
    if not simulation.quiet:
        print("fsdpkit: a Triton kernel needs a real GPU. Starting again, with Triton hidden.", file=sys.stderr)
    second = run(replace(simulation, hides_triton=True))
    if second.failure and "triton" in second.failure.traceback.lower():
        return first
    return replace(second, notes=(Clue(WITHOUT_TRITON, None), *second.notes))


class Job:
    def __init__(self, simulation: Simulation, scratch: Path, sandbox: Sandbox, folder: str) -> None:
        self.launched: list[subprocess.Popen[bytes]] = []
        self._sandbox = sandbox
        keep = partial(keep_downloads, sandbox.changes, folder)
        self._switchboard = Supervisor(str(scratch / SOCKET_FILE), simulation, keep)
        self._cpu_seconds, self._busy_at = 0.0, time.monotonic()

    def is_over(self) -> bool:
        """Wait a moment, and say whether there is anything left to wait for."""
        board = self._switchboard
        with board.changed:
            board.changed.wait(_TICK_SECONDS)
            statuses = [process.poll() for process in self.launched]
            for rank, status in enumerate(statuses):
                # Its last words may still be in the socket.
                if status and self.launched[rank].pid not in board.processes.values():
                    board.fail(_death(status, rank if len(statuses) > 1 else None))
            stuck = board.traffic.everyone_waits and not self._may_still_join(statuses)
            if stuck and not board.stopped:
                board.fail(self._deadlock())
            if board.stopped:  # what is left only waits for the ranks that have stopped
                return bool(stuck or board.failure or not board.traffic.has_ranks)
            # A helper that the script has left running is not waited for.
            talking = {process.pid for process in self.launched} & set(board.processes.values())
            return bool(board.failure) or (None not in statuses and not board.traffic.has_ranks and not talking)

    def outcome(self, timed_out: bool = False) -> Outcome:
        return explained(self._switchboard.outcome(timed_out), self._sandbox)

    def hand_out(self, task: Any) -> list[Any]:
        """Give a task to every process that asks for one. Their answers gather in the list that is returned."""
        return self._switchboard.hand_out(task)

    def kill(self) -> None:
        import psutil

        family = self._family()
        for leader in self.launched:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, signal.SIGKILL)
        for process in family:  # some start a session of their own
            with contextlib.suppress(psutil.Error):
                process.kill()
        for leader in self.launched:
            leader.wait()
        self._switchboard.close()

    def _family(self) -> "list[psutil.Process]":
        import psutil

        family = []
        running = [process.pid for process in self.launched if process.poll() is None]
        for pid in {*running, *self._switchboard.processes.copy().values()}:
            with contextlib.suppress(psutil.Error):
                family += [parent := psutil.Process(pid), *parent.children(recursive=True)]
        return family

    def _may_still_join(self, statuses: Sequence[int | None]) -> bool:
        import psutil

        latecomers = self._switchboard.traffic.latecomers
        if all(rank < len(statuses) and statuses[rank] is not None for rank in latecomers):
            return False
        if len(statuses) > 1 and max(latecomers) < len(statuses):
            return True
        # The script starts its own ranks, so only their silence says that none is on its way.
        seconds = 0.0
        for process in set(self._family()):
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        if abs(seconds - self._cpu_seconds) > 0.5:
            self._cpu_seconds, self._busy_at = seconds, time.monotonic()
        return time.monotonic() - self._busy_at < _IDLE_SECONDS

    def _deadlock(self) -> Failure:
        traffic = self._switchboard.traffic
        failure = traffic.deadlock()
        if traffic.latecomers and len(self.launched) == 1:
            remedy = " If a launcher or another machine starts the other ranks, pass their number as --ranks."
            return replace(failure, cause=Cause.UNKNOWN, message=failure.message + remedy)
        return failure


def _death(status: int, rank: int | None) -> Failure:
    if status > 0:
        return Failure(Cause.SCRIPT, f"The script exited with status {status}.", rank=rank)
    remedy = " If the machine ran out of RAM, try --shapes-only." if -status == signal.SIGKILL else ""
    return Failure(Cause.UNKNOWN, f"The process was ended by {signal.Signals(-status).name}.{remedy}", rank=rank)


@contextlib.contextmanager
def started(simulation: Simulation, python_arguments: Sequence[str], folder: Path | None = None) -> Iterator[Job]:
    with contextlib.ExitStack() as stack:
        # The script may write to this subfolder. The rest of the temporary folder is the sandbox's own.
        (scratch := stack.enter_context(temporary_folder()) / "run").mkdir()
        (scratch / "tmp").mkdir()
        start_in = _folder_to_start_in(folder)
        sandbox = stack.enter_context(sandboxed(scratch, start_in, python_arguments, simulation.allow_real_writes))
        simulation = replace(simulation, redirects_files=sandbox.protection is not Protection.OVERLAY)
        (scratch / SETTINGS_FILE).write_bytes(pickle.dumps(simulation))
        job = Job(simulation, scratch, sandbox, start_in)
        silence = subprocess.DEVNULL if simulation.quiet else None
        try:
            for rank in range(simulation.running_ranks):
                job.launched.append(
                    sandbox.spawn(
                        [sys.executable, *python_arguments],
                        env=_environment(simulation, scratch, rank) | variables(sandbox, scratch),
                        cwd=start_in,
                        stdin=silence,
                        stdout=silence,
                        stderr=silence,
                        start_new_session=True,
                    )
                )
            import_module("psutil")  # only now, while the script's processes start, since it takes as long
            yield job
        finally:
            job.kill()


def _folder_to_start_in(folder: Path | None) -> str:
    try:
        # In a rehearsal that redirects files, `os.getcwd` may name a folder that the kernel does not have.
        return os.path.realpath(folder) if folder else os.fsdecode(os.getcwdb())
    except FileNotFoundError:
        raise FsdpkitError("The current folder has been deleted. Change to one that exists.") from None


def _environment(simulation: Simulation, scratch: Path, rank: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    # Python imports sitecustomize from here, and so does every Python that the script starts.
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {
        SCRATCH_VARIABLE: str(scratch),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
    }
    if simulation.shapes_only:  # its real tensors are tiny, and on a busy machine threads would wait for each other
        environment.setdefault("OMP_NUM_THREADS", "1")
    cluster = simulation.cluster
    if cluster.ranks > 1:
        machine, local_rank = divmod(rank, cluster.ranks_per_machine)
        as_torchrun = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": machine,
            "ROLE_RANK": rank,
            "WORLD_SIZE": cluster.ranks,
            "LOCAL_WORLD_SIZE": cluster.ranks_per_machine,
            "GROUP_WORLD_SIZE": cluster.machines,
            "ROLE_WORLD_SIZE": cluster.ranks,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,  # never opened
            "TORCHELASTIC_RUN_ID": "simulation",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1),
        }
        environment |= {name: str(value) for name, value in as_torchrun.items()}
    return environment
