"""`parallelism="auto"`: search on virtual GPUs that have the real ones' free memory, before training starts."""

import inspect
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.estimate import Advice
from fsdpkit.plan.precision import Precision
from fsdpkit.planner.isolation import IsolationError
from fsdpkit.planner.machines import training_bytes
from fsdpkit.planner.peek import Look
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.search import serialization
from fsdpkit.planner.search.request import Request, ask, own_search_path
from fsdpkit.planner.search.workload import Arguments, Workload, cautious_step, training_step
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.common.nested import as_arguments
from fsdpkit.runtime.distributed.ranks import (
    expected_ranks,
    join_ranks,
    launched_per_machine,
    on_every_rank,
    on_first_rank,
)
from fsdpkit.simulator.hardware import Cluster, Gpu, format_bytes


@dataclass(frozen=True)
class Choice:
    options: dict[str, Any]  # over the recipe's
    reasons: tuple[str, ...]
    ranks: int | None = None  # if it needs another number of processes

    def applied_to(self, preferences: Preferences) -> Preferences:
        return replace(preferences, **self.options)


def is_undecided(preferences: Preferences) -> bool:
    """A named layout is taken as it is, except that a sharded one with an example gets the checkpointing it needs."""
    if preferences.plan is not None or preferences.splits or preferences.parallelism == "replicate":
        return False
    return not preferences.shards or (preferences.example is not None and preferences.activation_checkpointing is None)


def workload_of(model: nn.Module, example: Any, look: Look | None = None) -> Workload | str | None:
    """`look` gives a loader's batch, labels and all. If it cannot, the result is the reason why."""
    is_lightning = hasattr(model, "training_step") and hasattr(model, "configure_optimizers")
    base = Workload(model, None, cautious_step, keeps_gradients=True, is_muted=True)
    if example is not None or (example := getattr(model, "example_input_array", None)) is not None:
        return replace(base, batch=as_arguments(example))
    if look is None:
        return None
    try:
        first_batch = look()
    except IsolationError as error:
        return str(error).rstrip(".")
    first = first_batch[:1] if isinstance(first_batch, (tuple, list)) else first_batch
    if is_lightning:
        return replace(base, batch=first_batch, step=training_step, arguments=partial(_if_forward_takes, model))
    return replace(base, batch=as_arguments(first))


def _if_forward_takes(model: nn.Module, batch: Any) -> Arguments | None:
    args, kwargs = as_arguments(batch[:1] if isinstance(batch, (tuple, list)) else batch)
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return None
    return args, kwargs


def choose_on_every_rank(
    workload: Workload | str | None,
    preferences: Preferences,
    precision: Precision,
    device: torch.device,
    per_machine: int | None,
) -> Choice | None:
    """A collective, for processes that are already running. `workload` is as `workload_of` gives it."""
    join_ranks(device, cpu_offload=not dist.is_initialized())
    ranks = expected_ranks()
    per_machine = per_machine or launched_per_machine() or ranks
    machines, count = max(ranks // per_machine, 1), torch.cuda.device_count()
    others = [torch.device("cuda", index) for index in range(count) if index != device.index and ranks == 1]
    lacks = on_every_rank(lambda: None if isinstance(workload, Workload) else workload or "there is no loader")
    if lack := next(filter(None, lacks), None):
        return Choice({}, (f"Activations were not counted, since no batch could be read: {lack}. Give example=.",))
    assert isinstance(workload, Workload)
    reports = on_every_rank(lambda: free_gpus(device, [device, *others]))
    gpus = reports[0]
    if ranks > 1:
        spare = machines == 1 and count > per_machine and count % per_machine == 0
        gpus = (min((own[0] for own in reports), key=lambda gpu: gpu.memory),) * (count if spare else per_machine)
    if "gloo" not in dist.get_backend_config() and preferences.cpu_offload is None:
        preferences = replace(preferences, cpu_offload=False)  # it needs collectives on the CPU
    cluster = Cluster(gpus, machines, machines * len(gpus))
    choice = on_first_rank(lambda: choose(workload, preferences, precision, cluster, ranks))
    if choice.ranks:
        raise _too_many_processes(choice, ranks, machines)
    return choice


def choose_on_cpus(model: nn.Module, preferences: Preferences, device: torch.device) -> Choice | None:
    """A collective. CPU ranks share their RAM, and sharding would not divide the example's activations."""
    if preferences.example is None or preferences.shards:
        return None
    join_ranks(device, cpu_offload=False)
    state = training_bytes(model.parameters()) * (launched_per_machine() or expected_ranks())
    if not all(on_every_rank(lambda: 2 * state <= psutil.virtual_memory().available)):
        return None
    reason = f"Chose to replicate: the copies, with AdamW's state, take {format_bytes(state)}, under half the free RAM."
    return Choice({"parallelism": "replicate"}, (reason,))


def free_gpus(own: torch.device, devices: Sequence[torch.device]) -> tuple[Gpu, ...]:
    """Asking a GPU for its free memory leaves a context on it, so the others are taken to have lost what ours has."""
    free, total = torch.cuda.mem_get_info(own)
    lost = total - free - torch.cuda.memory_reserved(own)
    gpus = []
    for device in devices:
        properties = torch.cuda.get_device_properties(device)
        gpu = Gpu(properties.name, properties.total_memory - lost, (properties.major, properties.minor))
        gpus.append(replace(gpu, memory=gpu.memory + replace(gpu, memory=properties.total_memory).context_bytes))
    return tuple(gpus)


def choose(workload: Workload, preferences: Preferences, precision: Precision, cluster: Cluster, ranks: int) -> Choice:
    """`ranks` is how many processes there are, or would be without a split."""
    fallback = {"parallelism": "shard"}
    try:
        shipped = serialization.pack(
            replace(workload, preferences=replace(preferences, precision=precision, example=None))
        )
    except Exception as error:  # a model may hold anything
        return Choice(fallback, (f"Activations were not counted, since the model cannot be pickled ({error!r:.120}).",))
    announce("fsdpkit: choosing a layout on virtual GPUs...")
    try:
        advice = ask(Request(cluster, shipped=shipped, search_path=own_search_path(), ranks=ranks, at_launch=True))
    except (FsdpkitError, OSError) as error:  # what is wrong with the recipe is said again when it is applied
        advice = Advice("unknown", remarks=(str(error),))
    if advice.verdict == "unknown":
        return Choice(fallback, (f"Activations were not counted. {' '.join(advice.remarks)}",))
    if advice.plan is None:
        raise FsdpkitError(
            f"No layout fits these GPUs ({advice.subject}). {_figures(advice)} {' '.join(advice.remarks)} "
            "To try all the same, name a parallelism in the recipe."
        )
    assert advice.best
    peak = advice.best.fullest
    reasons = [
        f"Chose to {advice.best.title}: on virtual GPUs it reserves {format_bytes(peak.peak_reserved)} of the "
        f"{format_bytes(peak.memory - peak.context)} that are free{', which is tight' * (advice.verdict == 'tight')}.",
        *filter(None, [_figures(advice)]),
        *advice.remarks,
    ]
    return Choice(advice.best.options, tuple(reasons), None if advice.best.ranks == ranks else advice.best.ranks)


def _figures(advice: Advice) -> str:
    figures = [
        f"{each.title}, {'over ' * each.is_lower_bound}{format_bytes(each.fullest.peak_reserved)}"
        for each in (*advice.rejected, *filter(None, [None if advice.plan else advice.best]))
        if not each.problem
    ]
    return f"Too much: {'; '.join(figures)}." if figures else ""


def _too_many_processes(choice: Choice, ranks: int, machines: int) -> FsdpkitError:
    assert choice.ranks
    per_machine = choice.ranks // machines
    script = " ".join([os.path.basename(sys.argv[0]) if sys.argv[0] else "SCRIPT", *sys.argv[1:]])
    command = "python" if choice.ranks == 1 else f"torchrun --nproc-per-node {per_machine}"
    return FsdpkitError(
        f"The model fits only when it is split, which takes {choice.ranks} of the {ranks} processes that were started. "
        f"{' '.join(choice.reasons)} Run `{command} {script}`{' on each machine, with its options' * (machines > 1)}. "
        f"Under Lightning's launcher, give the recipe stages={choice.options['stages']}. "
        f"The global batch is then {choice.ranks}/{ranks} of what it would be now."
    )
