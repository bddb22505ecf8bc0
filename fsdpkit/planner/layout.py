"""The one way from preferences to a trained layout: choose it, then apply it. Every interface goes through here."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.plan.precision import Precision
from fsdpkit.planner import at_launch
from fsdpkit.planner.peek import peek
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.saved_plans import refuse_misfit
from fsdpkit.planner.sharding import plan_sharding
from fsdpkit.planner.split.plan import plan_split
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.description import describe
from fsdpkit.runtime.distributed.ranks import expected_ranks
from fsdpkit.runtime.fsdp.apply import apply_plan
from fsdpkit.runtime.parallel_model import ParallelModel
from fsdpkit.runtime.placement.apply import apply_split
from fsdpkit.runtime.placement.devices import claim_devices
from fsdpkit.runtime.refusals import refuse_wrapped

_interceptors: list[Callable[[nn.Module, Preferences], Preferences]] = []


@dataclass(frozen=True)
class Layout:
    plan: Plan | SplitPlan
    devices: tuple[torch.device, ...]  # this rank's

    def apply(self, model: nn.Module) -> ParallelModel:
        """A collective. Changes `model` in place, and logs what was done."""
        parallel: ParallelModel
        if isinstance(self.plan, SplitPlan):
            parallel = apply_split(model, self.plan, self.devices)
        else:
            parallel = apply_plan(model, self.plan, self.devices[0])
        announce(describe(model))
        return parallel


def choose_layout(
    model: nn.Module,
    preferences: Preferences,
    precision: Precision,
    precision_reason: str,
    device: torch.device,
    ranks_per_machine: int | None = None,
    devices: Sequence[torch.device] | None = None,
    get_loader: Callable[[], Any] | None = None,
    choice: at_launch.Choice | None = None,
) -> Layout:
    """Leaves the model as it is. A split takes `devices`, or else this rank's share of the machine's GPUs.

    What the recipe leaves open is settled by `choice`, or by a search on its example or the loader's first batch.
    """
    for interceptor in _interceptors:
        preferences = interceptor(model, preferences)
    if preferences.plan is not None:
        refuse_misfit(preferences.plan, model, expected_ranks(), device)
    elif choice is None and device.type == "cuda" and at_launch.is_undecided(preferences):
        workload = at_launch.workload_of(model, preferences.example, get_loader and peek(get_loader))
        if workload or get_loader:  # with a loader, another rank may have a batch
            refuse_wrapped(model)
            choice = at_launch.choose_on_every_rank(workload, preferences, precision, device, ranks_per_machine)
    elif choice is None and at_launch.is_undecided(preferences):
        refuse_wrapped(model)
        choice = at_launch.choose_on_cpus(model, preferences, device)
    preferences = choice.applied_to(preferences) if choice else preferences
    layout = _lay_out(model, preferences, precision, precision_reason, device, ranks_per_machine, devices)
    reasons = choice.reasons if choice else ()
    if preferences.plan is not None:
        reasons = ("The layout is that of the recipe's plan.",)
    elif choice is None and isinstance(layout.plan, Plan):
        lacks_batch = device.type == "cuda" and at_launch.is_undecided(preferences)
        cause = ", since there is no example= and no loader" if lacks_batch else ""
        reasons = (f"Sharded by the size of the weights; activations were not counted{cause}.",)
    return Layout(dataclasses.replace(layout.plan, reasons=(*layout.plan.reasons, *reasons)), layout.devices)


def intercept(interceptor: Callable[[nn.Module, Preferences], Preferences]) -> None:
    """For planning a script that has a recipe already: see each model before it is changed, and say what it gets."""
    _interceptors.append(interceptor)


def _lay_out(
    model: nn.Module,
    preferences: Preferences,
    precision: Precision,
    precision_reason: str,
    device: torch.device,
    ranks_per_machine: int | None,
    devices: Sequence[torch.device] | None,
) -> Layout:
    if preferences.parallelism == "replicate":
        return Layout(plan_split(model, preferences, precision, precision_reason, [1]), (device,))
    if not preferences.splits:
        return Layout(
            plan_sharding(model, preferences, precision, precision_reason, device, ranks_per_machine), (device,)
        )
    refuse_wrapped(model)
    stages, reasons = _stage_devices(preferences, devices or claim_devices(device))
    capacities = [torch.cuda.get_device_properties(each).total_memory if each.type == "cuda" else 1 for each in stages]
    plan = plan_split(model, preferences, precision, precision_reason, capacities)
    return Layout(dataclasses.replace(plan, reasons=(*plan.reasons, *reasons)), stages)


def _stage_devices(
    preferences: Preferences, ours: Sequence[torch.device]
) -> tuple[tuple[torch.device, ...], list[str]]:
    wanted, ranks = preferences.gpus_per_copy or len(ours), expected_ranks()
    if ours[0].type != "cuda":
        return (ours[0],) * wanted, ["No GPU is in use, so every stage runs on the CPU."]
    if wanted > len(ours) or (ranks > 1 and len(ours) == 1 and not preferences.gpus_per_copy):
        raise FsdpkitError(_too_few(preferences, len(ours), ranks))
    reasons = []
    if len(ours) == 1:
        reasons.append("There is one GPU, so it holds the whole model.")
    if idle := ours[wanted:]:
        reasons.append(f"Not used, since a copy takes {wanted} GPUs: {', '.join(map(str, idle))}.")
    return tuple(ours[:wanted]), reasons


def _too_few(preferences: Preferences, have: int, ranks: int) -> str:
    wanted = preferences.gpus_per_copy or 2
    need = f"placement= names GPU {wanted - 1}" if preferences.placement else f"A split needs {wanted} GPUs"
    if ranks == 1:
        return f"{need}, but there {'are' if have > 1 else 'is'} only {have}, counted from 0. Use those, or add GPUs."
    copies = torch.cuda.device_count() // wanted
    command = f"torchrun --nproc-per-node {copies}" if copies > 1 else "python"
    return (
        f"{need}, but each of the {ranks} processes has only {have}. A split takes one process for each copy of the "
        f"model, and counts the GPUs within a copy. Start the script with `{command}`."
    )
