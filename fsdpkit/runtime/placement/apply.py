"""Apply a split to a model, in place."""

from collections.abc import Sequence

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import SplitPlan
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.common.deferred_reads import take_reads
from fsdpkit.runtime.common.initialisation import Initialiser
from fsdpkit.runtime.common.nested import wide
from fsdpkit.runtime.description import describe
from fsdpkit.runtime.distributed.ranks import agree_on_plan, join_ranks, rank_and_count
from fsdpkit.runtime.fsdp.apply import with_origins, wrap_modules
from fsdpkit.runtime.fsdp.optimizers import install_hooks, retire
from fsdpkit.runtime.placement.model import SplitModel
from fsdpkit.runtime.placement.modules import ModulePlacement
from fsdpkit.runtime.placement.optimizers import watch_split_optimizers
from fsdpkit.runtime.placement.replicas import take_first_ranks
from fsdpkit.structure.holders import find_tied_holders, refuse_parted, stage_of, stages_below
from fsdpkit.structure.norms import find_norms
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

    with torch.inference_mode(False):
        initialiser = Initialiser(model, devices[0])
        read_values = take_reads(model)
        _place_tensors(model, plan, devices, initialiser)
        take_first_ranks([*model.parameters(), *model.buffers()], devices[0])
        read_values()
    split = SplitModel(with_origins(plan, initialiser), tuple(devices[: plan.gpus]))
    wrap_modules(model, plan, split.device)
    below = stages_below(model, placement)
    for path, module in model.named_modules():
        if stages := below[module]:
            is_whole = len(stages) == 1
            ModulePlacement(split, module, min(stages) if is_whole else stage_of(path, placement), is_whole).install()
    # The names that scripts for DDP and for FSDP2 use to accumulate.
    vars(model).update(no_sync=split.no_sync, set_requires_gradient_sync=split.set_syncing)
    model.to(split.device)  # what moves with a module but is no buffer, such as a metric's state
    install_hooks()
    watch_split_optimizers()
    announce(describe(model))
    return split


def _place_tensors(
    model: nn.Module, plan: SplitPlan, devices: Sequence[torch.device], initialiser: Initialiser
) -> None:
    """Straight to its own GPU. A weight stays the same object, so an optimizer that has it keeps working."""
    placement = dict(plan.placement)
    in_fp32 = {part for path in plan.fp32_modules for part in model.get_submodule(path).modules()}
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
            value = nn.Parameter(value, tensor.requires_grad)
            vars(value).update(vars(tensor))
            retire(tensor, value, slots[0].name)
        for slot in slots:
            initialiser.put(slot, value)

    everything = find_slots(model)
    with initialiser.working():
        for tensor, slots in everything.items():
            place(tensor, slots)
