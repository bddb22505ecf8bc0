"""Plan a sharded run from a model's structure and sizes."""

from collections.abc import Collection

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import MIB, Plan
from fsdpkit.plan.precision import Precision
from fsdpkit.planner.machines import choose_shard_ranks
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.units import is_replicated, pack_units
from fsdpkit.runtime.distributed.ranks import expected_ranks, launched_per_machine
from fsdpkit.runtime.refusals import refuse_unshardable
from fsdpkit.structure.blocks import called_members, find_blocks
from fsdpkit.structure.experts import find_experts
from fsdpkit.structure.paths import lineage, parent_of, select, summarise
from fsdpkit.structure.weights import Weight, find_weights

# Master weights in a unit: enough to amortise a collective, and little beside any GPU's memory.
_UNIT_BYTES = 32 * MIB
# A convnet's activations dwarf its weights, so gathering those twice would buy next to no memory.
_IDLE_BYTES = {"transformer": 256 * MIB, "convnet": 1024 * MIB}
# Gathering a block above both of these whole would undo the sharding.
_DOMINANT_BYTES = 512 * MIB
_DOMINANT_SHARE = 1 / 4
# Whole fp32 gradients may take this share of a GPU while they accumulate.
_DEFERRED_SHARE = 1 / 8


def plan_sharding(
    model: nn.Module,
    preferences: Preferences,
    precision: Precision,
    precision_reason: str,
    device: torch.device,
    ranks_per_machine: int | None = None,
) -> Plan:
    """Decide everything, or refuse, without changing the model."""
    refuse_unshardable(model)
    blocks = choose_blocks(model, preferences)
    keep_fp32 = select(model, preferences.keep_fp32, "keep_fp32")
    weights = find_weights(model)
    sharded = [weight for weight in weights if not is_replicated(weight)]
    named = select(model, preferences.blocks, "blocks")
    divisible = _dominant(model, blocks) - named.keys()
    experts = _experts_to_join(model, blocks.keys() - divisible, named)
    shard_ranks, machines_reason = choose_shard_ranks(
        weights, preferences.shard_ranks, expected_ranks(), ranks_per_machine or launched_per_machine(), device
    )
    family = _family(weights) if preferences.family == "auto" else preferences.family
    unit_bytes = _UNIT_BYTES if preferences.unit_bytes is None else preferences.unit_bytes
    idle_bytes = _IDLE_BYTES[family] if preferences.idle_bytes is None else preferences.idle_bytes
    gradient_bytes = 4 * sum(weight.parameter.numel() for weight in sharded if weight.parameter.requires_grad)
    defer_reduction = not preferences.cpu_offload and (
        device.type != "cuda"
        or gradient_bytes <= _DEFERRED_SHARE * torch.cuda.get_device_properties(device).total_memory
    )

    reasons = [
        f"Precision is {precision}: {precision_reason}.",
        f"Treated as a {family} of {len(blocks)} blocks, merged into units of up to {unit_bytes / MIB:g} MiB; "
        f"up to {idle_bytes / MIB:g} MiB stays gathered between uses.",
    ]
    if machines_reason:
        reasons.append(machines_reason)
    if experts:
        lists = summarise(list(dict.fromkeys(experts.values())))
        reasons.append(f"Experts are gathered together, since ranks may call different ones: {lists}.")
    if divisible:
        reasons.append(
            f"Cut into layers, each being too much of the model to gather at once: {', '.join(sorted(divisible))}."
        )
    if not defer_reduction:
        reasons.append(
            "Accumulation reduces every micro-batch, since whole gradients would take "
            f"{gradient_bytes / MIB:,.0f} MiB of each GPU."
        )
    reasons += widening_reasons(model)
    return Plan(
        precision=precision,
        units=pack_units(sharded, blocks, divisible, experts, keep_fp32, precision, unit_bytes),
        replicated=tuple(weight.name for weight in weights if is_replicated(weight)),
        fp32_modules=called(keep_fp32),
        checkpointed=checkpointed_blocks(model, blocks, preferences.activation_checkpointing),
        shard_ranks=shard_ranks,
        cpu_offload=bool(preferences.cpu_offload),
        idle_bytes=idle_bytes,
        defer_reduction=defer_reduction,
        reasons=tuple(reasons),
    )


def choose_blocks(model: nn.Module, preferences: Preferences) -> dict[str, nn.Module]:
    """The blocks that the user named, and the detected ones that do not overlap them."""
    named = select(model, preferences.blocks, "blocks")
    around_named = {ancestor for path in named for ancestor in lineage(path)}
    candidates = named.keys() | (find_blocks(model).keys() - around_named)
    return {
        path: module
        for path, module in model.named_modules()
        if sum(ancestor in candidates for ancestor in lineage(path)) == 1 and path in candidates
    }


def widening_reasons(model: nn.Module) -> list[str]:
    if any(weight.requires_grad and weight.dtype.itemsize == 2 for weight in model.parameters()):
        return ["Trainable 16-bit weights were widened to fp32 master weights, which small updates need."]
    return []


def _dominant(model: nn.Module, blocks: dict[str, nn.Module]) -> set[str]:
    def master_bytes(module: nn.Module) -> int:
        return 4 * sum(parameter.numel() for parameter in module.parameters())

    limit = max(_DOMINANT_BYTES, _DOMINANT_SHARE * master_bytes(model))
    return {path for path, block in blocks.items() if master_bytes(block) > limit}


def _experts_to_join(model: nn.Module, whole_blocks: Collection[str], named: Collection[str]) -> dict[str, str]:
    """Those that no block holds together already, unless the user has named blocks among them."""
    opened = {ancestor for path in named for ancestor in lineage(path)}
    return {
        path: experts
        for path, experts in find_experts(model).items()
        if experts not in opened and not any(ancestor in whole_blocks for ancestor in lineage(parent_of(experts)))
    }


def _family(weights: list[Weight]) -> str:
    sizes = [(weight.parameter.ndim > 2, weight.parameter.numel()) for weight in weights]
    in_kernels = sum(size for is_kernel, size in sizes if is_kernel)
    return "convnet" if 2 * in_kernels > sum(size for _, size in sizes) else "transformer"


def called(modules: dict[str, nn.Module]) -> tuple[str, ...]:
    return tuple(member for path, module in modules.items() for member, _ in called_members(path, module))


def checkpointed_blocks(model: nn.Module, blocks: dict[str, nn.Module], wanted: int | None) -> tuple[str, ...]:
    """The first blocks, since theirs are the activations that live longest."""
    if not wanted:
        return ()
    if not blocks:
        raise FsdpkitError(
            f"activation_checkpointing={wanted} recomputes blocks, but {type(model).__name__} has no repeated parts. "
            "Name the modules to recompute with blocks=."
        )
    return called(blocks if wanted is True else dict(list(blocks.items())[:wanted]))
