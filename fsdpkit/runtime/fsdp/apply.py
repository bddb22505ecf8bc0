"""Shard a model in place, as a plan says."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import Plan
from fsdpkit.runtime import patches
from fsdpkit.runtime.common.aliases import find_storage_ties, find_views
from fsdpkit.runtime.common.announcements import announce_new_weights
from fsdpkit.runtime.common.deferred_reads import take_reads
from fsdpkit.runtime.common.entry_points import EntryPoints, Wrapper, new_weights
from fsdpkit.runtime.common.initialisation import Initialiser
from fsdpkit.runtime.common.nested import wide, widen
from fsdpkit.runtime.common.optimizers import watch_optimizers
from fsdpkit.runtime.distributed.agreement import from_first_rank
from fsdpkit.runtime.distributed.ranks import agree_on_plan, join_ranks, mesh_of, on_every_rank
from fsdpkit.runtime.fsdp.copying import allow_copying, left_out_of_copies
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.modules import ShardedEntryPoints
from fsdpkit.runtime.fsdp.tensors.assignment import for_plain_parameter
from fsdpkit.runtime.fsdp.tensors.on_wholes import WholeView, link_to, whole_copy
from fsdpkit.runtime.fsdp.tensors.operands import Link
from fsdpkit.runtime.fsdp.tensors.shard import Layout, Ranks, Shard, Sharded
from fsdpkit.runtime.fsdp.tensors.tensor import ShardedTensor
from fsdpkit.runtime.fsdp.units import ShardedUnit, Unit
from fsdpkit.runtime.fsdp.weights import ShardedWeight
from fsdpkit.runtime.transforms.fp32 import modules_in_fp32
from fsdpkit.runtime.transforms.loaded_dtype import lookup_dtype
from fsdpkit.runtime.transforms.order import choose_wrappers
from fsdpkit.structure.norms import find_norms
from fsdpkit.structure.paths import join, lineage, parent_of
from fsdpkit.structure.weights import find_slots


def apply_plan(model: nn.Module, plan: Plan, device: torch.device) -> ShardedModel:
    """A collective. Every rank starts from rank 0's weights, and one unit at a time visits the device."""
    join_ranks(device, plan.cpu_offload)
    plan = agree_on_plan(model, plan)
    sharded = ShardedModel(plan, Ranks(mesh_of(device, plan.shard_ranks)), device, _take_in_new_weights)
    wrappers = choose_wrappers(model, plan, device)
    with torch.inference_mode(False):
        ties, views, gradients = find_storage_ties(model), _views_to_keep(model, device), _gradients_so_far(model)
        initialiser = Initialiser(model, device)
        read_values = take_reads(model)
        initialiser.give_buffers_values()
        _place_buffers(model, modules_in_fp32(model, plan), sharded)
        _shard_weights(model, sharded, initialiser)
        read_values()
        _restore_what_was_shared(model, ties, views, gradients)
    sharded.plan = dataclasses.replace(plan, reasons=(*plan.reasons, *initialiser.reasons))
    _hook_into_modules(model, "", sharded, wrappers)
    with left_out_of_copies(model):
        # The names that scripts for DDP and for FSDP2 use to accumulate.
        vars(model).update(no_sync=sharded.no_sync, set_requires_gradient_sync=sharded.set_syncing)
    watch_optimizers()
    patches.allow_in_foreach(ShardedTensor)
    patches.convert_assigned_data((Sharded, WholeView), for_plain_parameter)
    return sharded


def _place_buffers(model: nn.Module, in_fp32: set[nn.Module], sharded: ShardedModel) -> None:
    norms = [norm for norm in find_norms(model).values() if norm not in sharded.modules]
    sharded.reduction.statistics.add(norms)
    in_fp32 = {*in_fp32, *norms}
    for module in model.modules():
        for buffer in module.buffers(recurse=False) if module not in sharded.modules else ():
            buffer.data = from_first_rank(widen(buffer) if module in in_fp32 else buffer, sharded.device)


def _shard_weights(model: nn.Module, sharded: ShardedModel, initialiser: Initialiser) -> None:
    plan, device = sharded.plan, sharded.device
    originals, slots = dict(model.named_parameters()), find_slots(model)

    def master(weight: nn.Parameter, value: Tensor, gathered_in: torch.dtype) -> nn.Parameter:
        # A frozen 16-bit weight that is used in 16 bits gains nothing from a wider master.
        dtype = weight.dtype if not weight.requires_grad and gathered_in.itemsize == 2 else wide(weight.dtype)
        if initialiser.will_be_read(weight):
            return nn.Parameter(torch.empty_like(value, dtype=dtype), weight.requires_grad)
        return nn.Parameter(from_first_rank(value.to(dtype), device, copy=not weight.is_meta), weight.requires_grad)

    def masters(names: Sequence[str], gathered_in: torch.dtype) -> list[nn.Parameter]:
        weights = [originals[name] for name in names]
        return [master(w, value, gathered_in) for w, value in zip(weights, initialiser.values(weights), strict=True)]

    def take_over(names: Sequence[str], shards: Iterable[Tensor], unit: Unit) -> None:
        for name, local in zip(names, shards, strict=True):
            _take_over(name, slots[originals[name]][0].module, originals[name], local, unit, sharded)

    with initialiser.working():
        # These first: they are quick, and the likeliest to lack an initialiser.
        replicas = masters(plan.replicated, torch.float32)
        for planned in plan.units:
            dtype, sibling = getattr(torch, planned.dtype), next(iter(sharded.reduction.order.units), None)
            unit = ShardedUnit(masters(planned.parameters, dtype), dtype, sharded.ranks.mesh, plan.cpu_offload, sibling)
            sharded.schedule.add_unit(unit)
            take_over(planned.parameters, unit.buffers, unit)
        take_over(plan.replicated, replicas, sharded.replicas)


def _take_over(
    name: str, module: nn.Module, parameter: nn.Parameter, local: Tensor, unit: Unit, sharded: ShardedModel
) -> None:
    is_sharded = isinstance(unit, ShardedUnit)
    if not is_sharded:
        local = local.detach().to("cpu" if sharded.plan.cpu_offload else sharded.device)
    shard = Shard(local, Layout(sharded.ranks, parameter.shape, is_sharded))
    ShardedWeight(name, parameter, shard, unit, sharded.schedule, lookup_dtype(module, parameter))


def _views_to_keep(model: nn.Module, device: torch.device) -> list[tuple[nn.Parameter, Tensor, int]]:
    """With their offsets. A move to another device would part a weight from its views without a recipe too."""
    return [
        (weight, view, int(view.storage_offset() - weight.storage_offset()))
        for weight, view in find_views(model.parameters())
        if weight.device == device or view.grad_fn is not None
    ]


def _gradients_so_far(model: nn.Module) -> dict[str, Tensor]:
    """A collective. Those of a backward before the recipe, with zeros where only another rank has one."""
    own = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    everyones = {name for names in on_every_rank(lambda: list(own)) for name in names}
    weights = ((name, weight) for name, weight in model.named_parameters() if name in everyones)
    return {name: own[name] if name in own else torch.zeros_like(weight) for name, weight in weights}


def _restore_what_was_shared(
    model: nn.Module, ties: dict[str, str], views: list[tuple[nn.Parameter, Tensor, int]], gradients: dict[str, Tensor]
) -> None:
    for name, first in ties.items():
        model.get_parameter(name).data = model.get_parameter(first).data
    for weight, view, offset in views:
        assert isinstance(weight, Sharded)
        shape, stride = view.shape, view.stride()

        def derive(
            whole: Tensor, shape: torch.Size = shape, stride: Sequence[int] = stride, at: int = offset
        ) -> Tensor:
            return whole.as_strided(shape, stride, whole.storage_offset() + at)

        link_to(view, Link(weight if view.grad_fn is not None else weight._shard, derive))
    for name, gradient in gradients.items():
        weight = model.get_parameter(name)
        weight.grad = gradient.detach().to(weight.dtype)


def _hook_into_modules(
    root: nn.Module, prefix: str, sharded: ShardedModel, wrappers: dict[nn.Module, list[Wrapper]]
) -> None:
    names = [name for name, _ in root.named_parameters(prefix, remove_duplicate=False)]
    with_weights = {path for name in names for path in lineage(name)}
    every: list[EntryPoints] = []
    with left_out_of_copies(root):
        for path, module in root.named_modules(prefix=prefix):
            if path in with_weights and module not in sharded.modules:
                every.append(ShardedEntryPoints(sharded, module, path, wrappers.get(module, ())))
                every[-1].install()
                allow_copying(module, path, sharded, apply_plan)
            elif module in wrappers:
                every.append(EntryPoints(sharded, module, path, wrappers[module]))
                every[-1].install()
    for entry_points in every:
        entry_points.wrap_methods()


def _take_in_new_weights(sharded: ShardedModel) -> None:
    """A collective. Weights that the script has added, such as a new head, become replicas with rank 0's values."""
    names = []
    for entry_points, name in list(new_weights(sharded)):
        parent, path = entry_points.module, join(entry_points.path, name)
        if sharded.manages(weight := parent.get_parameter(name)):  # under another name
            continue
        _refuse_new_tie(path, weight, sharded)
        whole = whole_copy(weight.detach()) if isinstance(weight, Sharded | WholeView) else weight
        gradient, value = weight.grad, from_first_rank(widen(whole), sharded.device)
        _take_over(path, parent.get_submodule(parent_of(name)), weight, value, sharded.replicas, sharded)
        weight.grad = None if gradient is None else widen(gradient)
        names.append(path)
        if "." in name:
            child = name.partition(".")[0]
            _place_buffers(parent.get_submodule(child), set(), sharded)
            _hook_into_modules(parent.get_submodule(child), join(entry_points.path, child), sharded, {})
    sharded.plan = dataclasses.replace(sharded.plan, replicated=(*sharded.plan.replicated, *names))
    watch_optimizers()
    announce_new_weights(names)


def _refuse_new_tie(name: str, weight: Tensor, sharded: ShardedModel) -> None:
    """As by `nn.Parameter(other.weight.T)`. A part of a weight that has left the model is no tie."""
    shard = weight._shard if isinstance(weight, Sharded) else vars(weight).pop("_cut_from", None)
    for owner in shard.live_owners() if shard else ():
        if any(owner.parameter is each for each in next(iter(sharded.modules)).parameters()):
            raise FsdpkitError(
                f"`{name}` shares its memory with `{owner.name}`, and a recipe cannot keep the two tied. For a tie, "
                "hold one nn.Parameter and take the view in forward. For a copy, use .detach().clone()."
            )
