"""Apply a split to a model, in place."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import SplitPlan
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.aliases import find_storage_ties
from fsdpkit.runtime.common.announcements import announce_new_weights
from fsdpkit.runtime.common.deferred_reads import take_reads
from fsdpkit.runtime.common.entry_points import EntryPoints, Wrapper, new_weights
from fsdpkit.runtime.common.initialisation import Initialiser
from fsdpkit.runtime.common.nested import wide
from fsdpkit.runtime.common.optimizers import watch_optimizers
from fsdpkit.runtime.distributed.ranks import agree_on_plan, join_ranks, rank_and_count
from fsdpkit.runtime.placement.drift import take_first_ranks
from fsdpkit.runtime.placement.model import SplitModel
from fsdpkit.runtime.placement.modules import ModulePlacement
from fsdpkit.runtime.placement.outputs import StageOutput
from fsdpkit.runtime.transforms.fp32 import modules_in_fp32
from fsdpkit.runtime.transforms.order import choose_wrappers
from fsdpkit.structure.holders import find_tied_holders, refuse_parted, stage_of, stages_below
from fsdpkit.structure.norms import find_norms
from fsdpkit.structure.paths import join, parent_of
from fsdpkit.structure.weights import Slot, find_slots


def apply_split(model: nn.Module, plan: SplitPlan, devices: Sequence[torch.device]) -> SplitModel:
    """A collective. Stage i goes to `devices[i]`, and every rank starts from rank 0's weights."""
    join_ranks(devices[0], cpu_offload=False)
    if rank_and_count()[1] > 1:
        plan = agree_on_plan(model, plan)
    if len(devices) < plan.gpus:
        raise FsdpkitError(f"The split needs {plan.gpus} GPUs for each rank, and this rank has {len(devices)}.")
    placement = dict(plan.placement)
    for names in find_tied_holders(model):
        refuse_parted({name: stage_of(path, placement) for path, name in names.items()})
    ties = find_storage_ties(model)
    for names in ties.items():  # type: ignore[assignment]
        refuse_parted({name: stage_of(parent_of(name), placement) for name in names})

    wrappers = choose_wrappers(model, plan, devices[0])
    with torch.inference_mode(False):
        initialiser = Initialiser(model, devices[0])
        read_values = take_reads(model)
        _place_tensors(model, plan, devices, initialiser)
        for name, first in ties.items():
            model.get_parameter(name).data = model.get_parameter(first).data
        take_first_ranks([*model.parameters(), *model.buffers()], devices[0])
        read_values()
    plan = dataclasses.replace(plan, reasons=(*plan.reasons, *initialiser.reasons))
    split = SplitModel(plan, tuple(devices[: plan.gpus]), _take_in_new_weights)
    _hook_into_modules(model, "", split, placement, wrappers)
    # The names that scripts for DDP and for FSDP2 use to accumulate.
    vars(model).update(no_sync=split.no_sync, set_requires_gradient_sync=split.set_syncing)
    model.to(split.device)  # what moves with a module but is no buffer, such as a metric's state
    if rank_and_count()[1] > 1:
        with split.plain_weights():
            split.reduction.drift.begin(list(split.weights))
            split.reduction.hook_into(split.weights)  # a script may use one before the first pass
    watch_optimizers()
    return split


def _hook_into_modules(
    root: nn.Module, prefix: str, split: SplitModel, placement: dict[str, int], wrappers: dict[nn.Module, list[Wrapper]]
) -> None:
    """The paths in `placement` are counted from `root`."""
    below = stages_below(root, placement)
    for name, module in root.named_modules():
        path, own = join(prefix, name).rstrip("."), wrappers.get(module, [])
        if module in split.modules or not (below[module] or own):
            continue
        entry_points = EntryPoints(split, module, path, own)
        if stages := below[module]:
            is_whole = len(stages) == 1
            stage = min(stages) if is_whole else stage_of(name, placement)
            entry_points = ModulePlacement(split, module, path, own, stage, is_whole)
        entry_points.install()
        entry_points.wrap_methods()
    split.count_weights()


def _take_in_new_weights(split: SplitModel) -> None:
    """A collective. What the script has added, such as a new head, goes to its parent's GPU with rank 0's values."""
    names: list[str] = []
    tensors: list[torch.Tensor] = []
    for placement, name in list(new_weights(split)):
        assert isinstance(placement, ModulePlacement)
        parent, child = placement.module, name.partition(".")[0]
        weight = parent.get_parameter(name)
        if isinstance(weight, StageOutput):  # as by nn.Parameter(other.weight.clone())
            torch_private.set_class(weight, nn.Parameter)
            vars(weight).clear()
        weight.data = weight.data.to(placement.device, wide(weight.dtype))
        names.append(join(placement.path, name))
        tensors.append(weight)
        if child != name and (module := parent.get_submodule(child)) not in split.modules:
            _hook_into_modules(module, join(placement.path, child), split, {"": placement.stage}, {})
            tensors += module.to(split.device).buffers()
    take_first_ranks(tensors, split.device)
    split.count_weights()
    split.reduction.drift.note_update(split.weights)
    watch_optimizers()
    announce_new_weights(names)


def _place_tensors(
    model: nn.Module, plan: SplitPlan, devices: Sequence[torch.device], initialiser: Initialiser
) -> None:
    """Straight to its own GPU. A weight stays the same object, so an optimizer that has it keeps working."""
    placement = dict(plan.placement)
    in_fp32 = modules_in_fp32(model, plan)
    in_fp32.update(find_norms(model).values())

    def place(tensor: torch.Tensor, slots: list[Slot]) -> None:
        is_weight = isinstance(tensor, nn.Parameter)
        # A frozen 16-bit weight that is used in 16 bits gains nothing from a wider master.
        is_master = is_weight and (tensor.requires_grad or plan.precision == "fp32")
        dtype = wide(tensor.dtype) if is_master or any(slot.module in in_fp32 for slot in slots) else tensor.dtype
        device = devices[stage_of(slots[0].path, placement)]
        value = initialiser.values([tensor])[0].to(device, dtype)
        if is_weight and not tensor.is_meta:
            gradient, tensor.grad, tensor.data = tensor.grad, None, value
            tensor.grad = None if gradient is None else gradient.to(device, dtype)
            return
        if isinstance(tensor, nn.Parameter):
            torch_private.exchange_contents(tensor, nn.Parameter(value, tensor.requires_grad))
            return
        for slot in slots:
            initialiser.put(slot, value)

    everything = find_slots(model)
    with initialiser.working():
        for tensor, slots in everything.items():
            place(tensor, slots)
