"""Ask a simulated process for a plan. Nothing here imports torch."""

import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.estimate import Advice
from fsdpkit.simulator.hardware import Cluster, lay_out, parse_gpus
from fsdpkit.simulator.inputs import Input, parse_input
from fsdpkit.simulator.launch import WITHOUT_TRITON, started, without_triton_if_need_be
from fsdpkit.simulator.outcome import Outcome
from fsdpkit.simulator.settings import Simulation

MOST_SECONDS = 900


@dataclass(frozen=True)
class Request:
    cluster: Cluster  # with a rank for each GPU
    target: str = ""  # as on the command line
    inputs: Sequence[Input] = ()
    arguments: Sequence[str] = ()
    options: dict[str, Any] = field(default_factory=dict)  # a recipe's, over those that the target has
    shipped: bytes = b""  # in place of a target: a workload from another process
    search_path: Sequence[str] = ()  # for what it imports
    ranks: int | None = None  # of the layouts that take one GPU each. Unset, one for each GPU
    at_launch: bool = False  # asks only for a layout, and for one with room to spare if there is any


def cluster_of(gpus: str) -> Cluster:
    return lay_out(gpus, len(parse_gpus(gpus)))


def request_about(
    target: str, gpus: str, inputs: Sequence[str], arguments: Sequence[str], options: dict[str, Any]
) -> Request:
    """Refuses what it can before torch is started."""
    path, is_in_file, name = target.partition(".py")
    if is_in_file and name[:1] in ("", ":") and not Path(f"{path}.py").is_file():
        raise FsdpkitError(f"There is no file {path}.py. Give FILE.py, FILE.py:CLASS or a Hugging Face name.")
    if target.endswith(".py") and inputs:
        raise FsdpkitError(f"A script brings its own batch. With --input, name the model too: {target}:CLASS.")
    if arguments and not target.endswith(".py"):
        raise FsdpkitError(
            "Arguments after -- are for a training script. Give a class its own: 'model.py:Net(depth=2)'."
        )
    return Request(cluster_of(gpus), target, [parse_input(text) for text in inputs], arguments, options)


def ask(
    request: Request, on_progress: Callable[[str], None] = lambda _: None, allow_real_writes: bool = False
) -> Advice:
    # At launch, the user's code is about to run for real, and a machine without a sandbox must still be able to train.
    allowed = allow_real_writes or request.at_launch
    simulation = Simulation(
        Cluster(request.cluster.gpus), shapes_only=True, quiet=True, alone=True, allow_real_writes=allowed
    )
    with tempfile.TemporaryDirectory(prefix="fsdpkit-") as folder:
        (path := Path(folder, "request")).write_bytes(pickle.dumps(request))
        outcome = without_triton_if_need_be(partial(_search, path, on_progress), simulation)
    answer = next((report for report in outcome.observations if not isinstance(report, str)), None)
    if isinstance(answer, FsdpkitError):
        raise answer
    advice = answer or Advice("unknown", remarks=(_why_not(outcome),))
    remarks = [note.text for note in outcome.notes if note.text == WITHOUT_TRITON]
    return replace(advice, remarks=(*advice.remarks, *remarks, *filter(None, [outcome.sandbox])))


def _search(request: Path, on_progress: Callable[[str], None], simulation: Simulation) -> Outcome:
    """The worker sends lines of progress, and then its answer."""
    deadline, told = time.monotonic() + MOST_SECONDS, 0
    with started(simulation, ["-m", "fsdpkit.planner.search.worker", str(request)]) as job:
        while True:
            over = job.is_over()
            outcome = job.outcome(timed_out=time.monotonic() > deadline)
            for report in outcome.observations[told:]:
                if not isinstance(report, str):
                    return outcome
                on_progress(report)
            told = len(outcome.observations)
            if over or outcome.timed_out:
                return outcome


def _why_not(outcome: Outcome) -> str:
    if failure := outcome.failure:
        return f"The model did not run on virtual GPUs: {failure.message}" + "".join(
            f" ({s})" for s in failure.stack[-1:]
        )
    if outcome.timed_out:
        return f"The search took more than {MOST_SECONDS} seconds."
    return "The script ended without an optimizer step. For a model alone, give FILE:CLASS and --input."


def own_search_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]
