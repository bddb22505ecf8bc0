"""Plan a split, or with one GPU for each copy, a replicated run."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import MIB, SplitPlan
from fsdpkit.plan.precision import Precision
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.sharding import called, checkpointed_blocks, choose_blocks, widening_reasons
from fsdpkit.planner.split.automatic import place_automatically
from fsdpkit.planner.split.manual import complete_placement, shorten
from fsdpkit.planner.split.trace import Step, trace_forward
from fsdpkit.runtime.distributed.ranks import expected_ranks
from fsdpkit.runtime.placement.micro_batches import BATCH_NORMS
from fsdpkit.runtime.refusals import refuse_sparse_gradients, refuse_unplaceable
from fsdpkit.structure.blocks import called_members
from fsdpkit.structure.holders import stages_below
from fsdpkit.structure.norms import find_norms
from fsdpkit.structure.paths import join, select, summarise


def plan_split(
    model: nn.Module, preferences: Preferences, precision: Precision, precision_reason: str, capacities: Sequence[int]
) -> SplitPlan:
    """Decide everything, or refuse, without changing the model. `capacities` has the bytes of each GPU of a copy."""
    refuse_unplaceable(model)
    if expected_ranks() > 1:
        refuse_sparse_gradients(model)
    blocks = choose_blocks(model, preferences)
    fp32_modules = called(select(model, preferences.keep_fp32, "keep_fp32"))
    checkpointed = checkpointed_blocks(model, blocks, preferences.activation_checkpointing)
    reasons = [f"Precision is {precision}: {precision_reason}."]
    if preferences.placement is not None:
        stages = complete_placement(model, preferences.placement)
        reasons.append("Placed by the recipe; what it does not name follows its tied weight or its neighbour.")
    elif len(capacities) == 1:
        stages = {"": 0}
    else:
        steps, counted = _trace(model, preferences, precision, fp32_modules, checkpointed)
        named = select(model, preferences.blocks, "blocks")
        placed = place_automatically(model, blocks, {*named, *checkpointed}, steps, capacities)
        stages = placed.stages
        peaks = ", ".join(f"{peak / MIB:,.0f}" for peak in placed.peaks)
        reasons.append(f"Placed for estimated peaks of {peaks} MiB with AdamW; {counted}.")
        if placed.cut_blocks:
            reasons.append(f"Cut into layers, which evens out the GPUs: {summarise(placed.cut_blocks)}.")
    placement = shorten(model, stages)
    below = stages_below(model, dict(placement))
    return SplitPlan(
        precision=precision,
        gpus=len(capacities),
        placement=placement,
        fp32_modules=fp32_modules,
        checkpointed=tuple(part for path in checkpointed for part in _within_stages(model, path, below)),
        micro_batches=preferences.micro_batches or 1,
        reasons=(*reasons, *_micro_batch_reasons(model, preferences, len(below[model])), *widening_reasons(model)),
    )


def _trace(
    model: nn.Module, preferences: Preferences, precision: Precision, *wrapped: tuple[str, ...]
) -> tuple[list[Step], str]:
    example: Any = preferences.example
    if example is None and (example := getattr(model, "example_input_array", None)) is None:
        return [], "activations were not counted, since the recipe has no example="
    try:
        return trace_forward(model, example, precision, *wrapped), "the example's activations are included"
    except Exception as error:  # the model's own code may raise anything
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        if isinstance(error, TypeError) and "forward()" in str(error):
            raise FsdpkitError(
                f"example= does not suit {type(model).__name__} ({cause}). Give one batch of forward's inputs: "
                "a tensor, a tuple of its arguments, or a dict of its keywords."
            ) from error
        return [], f"activations were not counted, since the example did not run on shapes alone ({cause})"


def _within_stages(model: nn.Module, path: str, below: dict[nn.Module, set[int]]) -> list[str]:
    """A block that spans stages is recomputed in parts, so that each GPU holds only its own."""
    module = model.get_submodule(path)
    if len(below[module]) <= 1:
        return [member for member, _ in called_members(path, module)]
    children = [join(path, name) for name, child in module.named_children() if below[child]]
    return [part for child in children for part in _within_stages(model, child, below)]


def _micro_batch_reasons(model: nn.Module, preferences: Preferences, stages: int) -> list[str]:
    if (count := preferences.micro_batches or 1) == 1:
        return []
    if stages == 1:
        return [f"micro_batches={count} has no effect, since the model is on one stage."]
    reasons = [f"Each training batch is cut into {count} micro-batches along its first dimension."]
    if norms := [path for path, norm in find_norms(model).items() if isinstance(norm, BATCH_NORMS)]:
        reasons.append(f"Batches are not cut while a BatchNorm trains, since it needs them whole: {summarise(norms)}.")
    return reasons
