"""Choose a layout before Lightning starts its processes, since a split takes fewer of them."""

import json
import os
from dataclasses import asdict, replace
from typing import Any

import torch

from fsdpkit.plan.precision import Precision
from fsdpkit.planner import at_launch
from fsdpkit.planner.at_launch import Choice
from fsdpkit.planner.peek import peek
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.saved_plans import fingerprint
from fsdpkit.simulator.hardware import Cluster

_VARIABLE = "FSDPKIT_CHOICE"  # how the processes that Lightning starts learn of it


def choose_before_launch(
    trainer: Any, preferences: Preferences, precision: Precision, devices: list[torch.device], loader: Any
) -> Choice | None:
    """None leaves the choice to the running processes."""
    strategy, module = trainer.strategy, trainer.lightning_module
    if devices[0].type != "cuda" or not at_launch.is_undecided(preferences):
        return None
    digest = fingerprint(module).digest
    if (earlier := json.loads(os.environ.get(_VARIABLE, "{}"))).pop("digest", None) == digest:
        return Choice(**earlier)
    starts_processes = not strategy.cluster_environment.creates_processes_externally and strategy.num_nodes == 1
    has_weights = next(module.parameters(), None) is not None  # configure_model may not have run
    if not (starts_processes and has_weights and trainer.state.fn == "fit"):
        return None
    if (workload := at_launch.workload_of(module, preferences.example, peek(lambda: loader))) is None:
        return None
    count = len(devices)
    cluster = Cluster(at_launch.free_gpus(devices[0], devices), 1, count)
    choice = at_launch.choose(workload, preferences, precision, cluster, count)
    if choice.ranks:
        change = (
            f"A split takes one process for each copy, so there are {choice.ranks} in place of {count}, and the global "
            f"batch is {choice.ranks}/{count} of what it would be. accumulate_grad_batches can make that up."
        )
        choice = replace(choice, reasons=(*choice.reasons, change))
    os.environ[_VARIABLE] = json.dumps({"digest": digest, **asdict(choice)})
    return choice
