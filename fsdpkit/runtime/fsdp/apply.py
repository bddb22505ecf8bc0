"""Apply a plan to a model, in place."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.checkpoint.state_dicts import accept_plain_state, refuse_pickling_shards
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.common.autocast import run_in_fp32
from fsdpkit.runtime.common.deferred_reads import take_reads
from fsdpkit.runtime.common.entry_points import wrap_entry_points
from fsdpkit.runtime.common.initialisation import Initialiser
from fsdpkit.runtime.common.nested import wide, widen
from fsdpkit.runtime.common.statistics import RunningStatistics
from fsdpkit.runtime.description import describe
from fsdpkit.runtime.distributed.ranks import AnyPlan, agree_on_plan, join_ranks, mesh_of
from fsdpkit.runtime.fsdp import gradient_hooks
from fsdpkit.runtime.fsdp.copying import allow_copying, left_out_of_copies
from fsdpkit.runtime.fsdp.list_operators import speed_up_list_operators
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.optimizers import retire, watch_optimizers
from fsdpkit.runtime.fsdp.parameter_table import Lookup, ParameterTable
from fsdpkit.runtime.fsdp.reduction import Reduction
from fsdpkit.runtime.fsdp.schedule import Schedule
from fsdpkit.runtime.fsdp.units import Replicas, ShardedUnit
from fsdpkit.runtime.fsdp.whole_scalars import make_numbers_whole
from fsdpkit.runtime.transforms import sync_batchnorm
from fsdpkit.runtime.transforms.activation_checkpointing import checkpoint_activations
from fsdpkit.structure.norms import find_norms
from fsdpkit.structure.paths import lineage, summarise
from fsdpkit.structure.weights import find_slots


def apply_plan(model: nn.Module, plan: Plan, device: torch.device) -> ShardedModel:
    """A collective. Every rank starts from rank 0's weights, and one unit at a time visits the device."""
    sharded = _apply_quietly(model, plan, device)
    announce(describe(model))
    return sharded


def _apply_quietly(model: nn.Module, plan: Plan, device: torch.device) -> ShardedModel:
    join_ranks(device, plan.cpu_offload)
    plan = agree_on_plan(model, plan)
    mesh = mesh_of(device, plan.shard_ranks)
    norms = list(find_norms(model).values())
    with torch.inference_mode(False):
        initialiser = Initialiser(model, device)
        read_values = take_reads(model)
        initialiser.give_buffers_values()
        _place_buffers(model, plan, norms, device)
        units, replicas = _shard_weights(model, plan, mesh, device, initialiser)
        read_values()
    plan = with_origins(plan, initialiser)

    reduction = Reduction(units, replicas, RunningStatistics(norms), device, plan.defer_reduction)
    schedule = Schedule(units, replicas, reduction, plan.idle_bytes, device)
    sharded = ShardedModel(plan, device, units, replicas, schedule, reduction)
    with left_out_of_copies(model):
        wrap_modules(model, plan, device)
        _hook_into_model(model, sharded)
    watch_optimizers(model, sharded)
    torch_private.make_loss_scaling_agree()
    make_numbers_whole()
    speed_up_list_operators()
    return sharded


def _place_buffers(model: nn.Module, plan: Plan, norms: list[nn.Module], device: torch.device) -> None:
    in_fp32 = {*norms, *(part for path in plan.fp32_modules for part in model.get_submodule(path).modules())}
    for module in model.modules():
        for buffer in module.buffers(recurse=False):
            buffer.data = _from_first_rank(widen(buffer) if module in in_fp32 else buffer, device)


def _shard_weights(
    model: nn.Module, plan: Plan, mesh: DeviceMesh, device: torch.device, initialiser: Initialiser
) -> tuple[tuple[ShardedUnit, ...], Replicas]:
    originals = dict(model.named_parameters())
    slots = find_slots(model)

    def master(weight: nn.Parameter, value: torch.Tensor, gathered_in: torch.dtype) -> nn.Parameter:
        # A frozen 16-bit weight that is used in 16 bits gains nothing from a wider master.
        dtype = weight.dtype if not weight.requires_grad and gathered_in.itemsize == 2 else wide(weight.dtype)
        if initialiser.will_be_read(weight):
            return nn.Parameter(torch.empty_like(value, dtype=dtype), weight.requires_grad)
        return nn.Parameter(_from_first_rank(value.to(dtype), device, copy=not weight.is_meta), weight.requires_grad)

    def masters(names: Sequence[str], gathered_in: torch.dtype) -> list[nn.Parameter]:
        weights = [originals[name] for name in names]
        return [master(w, value, gathered_in) for w, value in zip(weights, initialiser.values(weights), strict=True)]

    def replace(names: Sequence[str], successors: Sequence[nn.Parameter]) -> None:
        for name, successor in zip(names, successors, strict=True):
            original = originals.pop(name)
            for slot in slots.pop(original):
                initialiser.put(slot, successor)
            vars(successor).update(vars(original))  # marks such as Mamba's _no_weight_decay
            gradient_hooks.carry_over(original, successor)
            retire(original, successor, name)

    with initialiser.working():
        # These first: they are quick, and the likeliest to lack an initialiser.
        replicas = Replicas(masters(plan.replicated, torch.float32), mesh, plan.cpu_offload)
        units: list[ShardedUnit] = []
        for unit in plan.units:
            dtype, sibling = getattr(torch, unit.dtype), next(iter(units), None)
            units.append(ShardedUnit(masters(unit.parameters, dtype), dtype, mesh, plan.cpu_offload, sibling))
            replace(unit.parameters, units[-1].parameters)
        replace(plan.replicated, replicas.parameters)
    return tuple(units), replicas


def _from_first_rank(tensor: torch.Tensor, device: torch.device, copy: bool = True) -> torch.Tensor:
    ours = tensor.detach().to(device, memory_format=torch.contiguous_format, copy=copy)
    if ours.layout is torch.strided:
        ours = ours.contiguous()
        dist.broadcast(ours.view(-1).view(torch.uint8), src=0)  # as bytes: no backend takes every dtype
    return ours


def with_origins(plan: AnyPlan, initialiser: Initialiser) -> AnyPlan:
    reasons = list(plan.reasons)
    if initialiser.to_read:
        reasons.append(f"Read {initialiser.to_read:,} tensors shard by shard.")
    if initialiser.to_initialise:
        reasons.append(f"Initialised from the meta device: {summarise(initialiser.to_initialise)}.")
    return dataclasses.replace(plan, reasons=tuple(reasons))


def wrap_modules(model: nn.Module, plan: Plan | SplitPlan, device: torch.device) -> None:
    if device.type == "cpu":
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                sync_batchnorm.run_on_cpu(module)
    for path in plan.fp32_modules:
        run_in_fp32(model.get_submodule(path), device)
    for path in plan.checkpointed:
        checkpoint_activations(model.get_submodule(path))


def _hook_into_model(model: nn.Module, sharded: ShardedModel) -> None:
    lookup = Lookup(sharded.schedule, sharded.device)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    with_weights = {path for name in names for path in lineage(name)}
    for path, module in model.named_modules():
        if path not in with_weights:
            continue
        sharded.attach(module)
        torch_private.mark_as_fsdp(module)
        torch_private.refuse_ddp(module)
        wrap_entry_points(module, sharded, lookup)
        allow_copying(module, path, sharded, _apply_quietly)
        if table := torch_private.parameter_table(module):
            torch_private.set_parameter_table(module, ParameterTable(table, path, lookup))
            module.register_load_state_dict_pre_hook(accept_plain_state)
            module.register_state_dict_post_hook(refuse_pickling_shards)
    # The names that scripts for DDP and for FSDP2 use to accumulate.
    vars(model).update(no_sync=sharded.reduction.no_sync, set_requires_gradient_sync=sharded.reduction.set_syncing)
