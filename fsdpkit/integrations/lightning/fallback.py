"""Choose a layout before Lightning starts its processes, since a split takes fewer of them."""

import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.plan.precision import Precision
from fsdpkit.planner import at_launch
from fsdpkit.planner.at_launch import Choice
from fsdpkit.planner.peek import peek
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.saved_plans import fingerprint
from fsdpkit.planner.search.workload import Workload
from fsdpkit.runtime.distributed.ranks import on_first_rank
from fsdpkit.runtime.parallel_model import find_parallel
from fsdpkit.simulator.hardware import Cluster

_VARIABLE = "FSDPKIT_CHOICE"  # how the processes that Lightning starts learn of it. It is set only while they start


@dataclass(frozen=True)
class _Launch:
    """The choice that this job's processes were started for."""

    digest: str  # of the model
    choice: Choice


_launches: list[_Launch] = []  # at most one, since Lightning starts processes once
_choices: WeakKeyDictionary[nn.Module, Choice] = WeakKeyDictionary()


def choose_before_launch(
    trainer: Any, preferences: Preferences, precision: Precision, devices: list[torch.device], loader: Any
) -> Choice | None:
    """None leaves the choice to the running processes."""
    module = trainer.lightning_module
    if devices[0].type != "cuda" or not at_launch.is_undecided(preferences):
        return None
    if find_parallel(module):  # it keeps its layout, and so its number of processes
        return _choices.get(module)
    if choice := _choose(trainer, preferences, precision, devices, loader):
        _choices[module] = choice
    return choice


def end_launch() -> None:
    """Call it once the processes are running, so that no later Trainer or program takes this choice for its own."""
    os.environ.pop(_VARIABLE, None)


def _choose(
    trainer: Any, preferences: Preferences, precision: Precision, devices: list[torch.device], loader: Any
) -> Choice | None:
    strategy, module, count = trainer.strategy, trainer.lightning_module, len(devices)
    digest = fingerprint(module).digest

    def search(preferences: Preferences, ranks: int) -> Choice | None:
        has_weights = next(module.parameters(), None) is not None  # configure_model may not have run
        if not has_weights or trainer.state.fn != "fit":
            return None
        workload = at_launch.workload_of(module, preferences.example, None if loader is None else peek(lambda: loader))
        if not isinstance(workload, Workload):
            return None  # the running processes look again, and say why if they find no batch either
        cluster = Cluster(at_launch.free_gpus(devices[0], devices), 1, count)
        return at_launch.choose(workload, preferences, precision, cluster, ranks)

    if dist.is_initialized() and _launches and (ranks := _launches[0].choice.ranks) and count > ranks:
        # An earlier split left too few processes for any other layout, and Lightning starts no more.
        split = Choice(
            {"parallelism": "split", "stages": count // ranks},
            (f"Split, since an earlier Trainer started {ranks} processes for these {count} GPUs.",),
        )
        found = on_first_rank(lambda: search(split.applied_to(preferences), ranks))
        if found and found.options.get("parallelism") == "split":
            return Choice(found.options, (*split.reasons, *found.reasons))
        same = _launches[0].choice.options if digest == _launches[0].digest else {}
        is_same_split = same.get("stages") == count // ranks
        return Choice(same if is_same_split else split.options, (*split.reasons, *(found.reasons if found else ())))
    if strategy.cluster_environment.creates_processes_externally:
        handed = json.loads(os.environ.get(_VARIABLE, "{}")) if strategy.cluster_environment.local_rank() else {}
        choice = Choice(**handed) if handed.pop("digest", None) == digest else None
    elif strategy.num_nodes == 1 and (choice := search(preferences, count)):
        choice = _with_change_of_batch(choice, count)
        os.environ[_VARIABLE] = json.dumps({"digest": digest, **asdict(choice)})
    else:
        return None
    if choice:
        _launches[:] = [_Launch(digest, choice)]
    return choice


def _with_change_of_batch(choice: Choice, gpus: int) -> Choice:
    if not choice.ranks:
        return choice
    change = (
        f"A split takes one process for each copy, so there are {choice.ranks} in place of {gpus}, and the global "
        f"batch is {choice.ranks}/{gpus} of what it would be. accumulate_grad_batches can make that up."
    )
    return replace(choice, reasons=(*choice.reasons, change))
