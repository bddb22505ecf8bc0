"""Show what a simulation found: the peaks on stdout, and a failure or a guess on stderr."""

import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from fsdpkit.simulator.hardware import format_bytes
from fsdpkit.simulator.outcome import Cause, Clue, Failure, Outcome, Site, Usage, Use
from fsdpkit.simulator.settings import Simulation

_MOST_NOTES = 12


def as_json(outcome: Outcome) -> dict[str, Any]:
    failure = outcome.failure
    return {
        "devices": [
            {
                "name": f"cuda:{usage.number}",
                "peak_allocated": usage.peak_allocated,
                "peak_reserved": usage.peak_reserved,
                "capacity": usage.gpu.memory,
                "peak": {use.name.lower(): usage.uses.get(use, 0) for use in Use},
                "peak_at": usage.site and usage.site._asdict(),
            }
            for usage in outcome.usages
        ],
        "steps": outcome.steps,
        "notes": [*filter(None, [outcome.sandbox]), *map(str, outcome.notes)],
        "failure": failure
        and {
            "cause": failure.cause.value,
            "message": failure.message,
            "rank": failure.rank,
            "stack": [site._asdict() for site in failure.stack],
            "clues": [str(clue) for clue in failure.clues],
        },
    }


def show(simulation: Simulation, outcome: Outcome) -> None:
    if outcome.failure and outcome.failure.traceback:
        print(outcome.failure.traceback, file=sys.stderr)
    print("\n".join(_summary(simulation, outcome)), flush=True)
    if outcome.sandbox:
        print(f"note: {outcome.sandbox}", file=sys.stderr)
    for note in outcome.notes[:_MOST_NOTES]:
        print(f"note: {_clue(note)}", file=sys.stderr)
    if len(outcome.notes) > _MOST_NOTES:
        print(f"note: and {len(outcome.notes) - _MOST_NOTES} more, which --report lists", file=sys.stderr)
    if outcome.failure:
        print("\n".join(_failure(outcome.failure)), file=sys.stderr)
    elif outcome.timed_out:
        print(f"\nfsdpkit: gave up after {simulation.timeout:g} seconds (--timeout).", file=sys.stderr)


def _place(site: Site) -> str:
    inside = site.path.startswith(os.getcwd() + os.sep)
    return f"{os.path.relpath(site.path) if inside else site.path}:{site.line}"


def _clue(clue: Clue) -> str:
    return f"{clue.text} at {_place(clue.site)}" if clue.site else clue.text


def _quoted(site: Site) -> str:
    return linecache.getline(site.path, site.line).strip()


def _failure(failure: Failure) -> Iterator[str]:
    where = f"{_place(failure.stack[-1])}: " if failure.stack else ""
    verdict = "cannot be simulated" if failure.cause is Cause.UNKNOWN else "error"
    yield f"\n{where}{verdict}{'' if failure.rank is None else f' on rank {failure.rank}'}"
    if failure.stack:
        yield f"    {_quoted(failure.stack[-1])}"
    yield from (f"  {line}" for line in failure.message.splitlines())
    for clue in failure.clues:
        yield f"  {_clue(clue)}"
        if clue.site and clue.site not in failure.stack[-1:]:
            yield f"    {_quoted(clue.site)}"
    if failure.cause is Cause.UNKNOWN:
        yield "  This is a limit of the simulator, and need not be a fault of the script."


def _summary(simulation: Simulation, outcome: Outcome) -> Iterator[str]:
    cluster = simulation.cluster
    steps = f"{outcome.steps} optimizer step{'s' * (outcome.steps != 1)}"
    ending = "stopped after" if outcome.stopped or outcome.failure or outcome.timed_out else "finished, with"
    yield f"\nVirtual GPUs{', shapes only' * simulation.shapes_only}: {ending} {steps}."
    if cluster.machines > 1:
        yield f"{cluster.machines} machines of {len(cluster.gpus)} GPUs, numbered through."
    if simulation.running_ranks < cluster.ranks:
        yield f"Ranks 0 and 1 ran; rank 1 stands for the other {cluster.ranks - simulation.running_ranks}."
    for _, alike in groupby(outcome.usages, key=lambda usage: replace(usage, number=0)):
        yield from _gpus(list(alike), "no figures" if outcome.exit_status and cluster.ranks > 1 else "unused")
    if used := [usage.gpu for usage in outcome.usages if usage.processes and usage.gpu.context_bytes]:
        yield (
            f"Assumed: {format_bytes(used[0].context_bytes)} of context for each process, on top of what is reserved; "
            f"cuBLAS workspaces of {format_bytes(used[0].workspace_bytes)}; none for cuDNN or NCCL."
        )


def _gpus(alike: Sequence[Usage], if_empty: str) -> Iterator[str]:
    usage = alike[0]
    name = f"cuda:{usage.number}" + (f"-{alike[-1].number}" if len(alike) > 1 else "")
    if not usage.peak_reserved:
        yield f"{name}  {if_empty}"
        return
    yield (
        f"{name}  peak {format_bytes(usage.peak_allocated)} allocated, {format_bytes(usage.peak_reserved)} reserved, "
        f"of {format_bytes(usage.gpu.memory)}" + (f", at {_place(usage.site)}" if usage.site else "")
    )
    yield "  " + ", ".join(f"{use.value} {format_bytes(usage.uses.get(use, 0))}" for use in Use)
    if usage.processes > 1:
        yield f"  {usage.processes} processes share this GPU. Their peaks are added; each ran as if it were alone."
