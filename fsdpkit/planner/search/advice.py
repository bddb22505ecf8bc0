"""Put a search into words and figures: the plan, the largest batch, and what to do if nothing fits."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fsdpkit.plan.estimate import Advice, Estimate
from fsdpkit.plan.saved import Hardware, SavedPlan
from fsdpkit.planner.saved_plans import fingerprint
from fsdpkit.planner.search.layout_search import Ladder
from fsdpkit.planner.search.request import Request
from fsdpkit.planner.search.trial import Attempt, run_trial
from fsdpkit.planner.search.workload import Workload
from fsdpkit.runtime.common.autocast import default_precision
from fsdpkit.runtime.common.nested import find_tensors
from fsdpkit.simulator.hardware import GIB, format_bytes
from fsdpkit.structure.paths import abbreviate, select

_MOST_BATCH_TRIALS = 5
_AMPLE_FACTOR, _AMPLE_BATCH = 64, 1024  # beyond both, nobody needs to know just where the limit is
_STATE = ("weights", "gradients", "optimizer state", "weights, gradients and optimizer state")


def advise(request: Request, workload: Workload, progress: Callable[[str], None]) -> Advice:
    precision = workload.preferences.precision or default_precision(torch.device("cuda"))[0]
    workload = replace(workload, preferences=replace(workload.preferences, precision=precision))
    ladder = Ladder(request, workload, progress)
    chosen = ladder.climb()
    measured = [pair for pair in ladder.tried if not pair[1].problem]
    advice = Advice("unknown", _describe(workload), gpus=request.cluster.ranks, batch=workload.batch_size)
    if not measured:
        return replace(advice, remarks=tuple(dict.fromkeys(str(estimate.problem) for _, estimate in ladder.tried)))

    attempt, best = chosen or min(measured, key=lambda pair: (not pair[1].parts, pair[1].fullest.fullness))
    rejected = tuple(estimate for _, estimate in ladder.tried if estimate is not best and not estimate.is_accepted)
    skips = request.at_launch or best.is_lower_bound
    largest, is_near = (None, False) if skips else _largest_batch(workload, attempt, best, progress)
    advice = replace(
        advice, verdict=best.verdict, best=best, rejected=rejected, largest_batch=largest, batch_limit_is_near=is_near
    )
    if chosen is None:
        return replace(
            advice,
            remarks=(_what_sets_the_peak(best), _smallest_change(best, largest), *_on_gaps(best), *workload.remarks),
        )
    hardware = Hardware(best.ranks, len(best.gpus), min(gpu.memory for gpu in best.gpus))
    plan = SavedPlan(_options(workload, best), fingerprint(workload.model), hardware)
    return replace(advice, plan=plan, remarks=workload.remarks)


def _describe(workload: Workload) -> str:
    count = sum(weight.numel() for weight in workload.model.parameters())
    tensors = [tensor for tensor in find_tensors(workload.batch, objects_deep=0) if tensor.dim()]
    shapes = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors[:3])
    optimizers = ", ".join(type(optimizer).__name__ for optimizer in workload.optimizers(workload.model))
    return (
        f"{type(workload.model).__name__}, {count:,} parameters, in {workload.preferences.precision} "
        f"with {optimizers}; a batch of {shapes}{', ...' * (len(tensors) > 3)} for each rank"
    )


def _options(workload: Workload, best: Estimate) -> dict[str, Any]:
    """All that a recipe needs to come to this very layout, as plain data."""
    asked = workload.preferences
    options: dict[str, Any] = {"precision": asked.precision}
    for name in ("activation_checkpointing", "micro_batches"):
        options |= {name: getattr(asked, name)} if getattr(asked, name) else {}
    for name in ("blocks", "keep_fp32"):
        options |= (
            {name: abbreviate(select(workload.model, getattr(asked, name), name))} if getattr(asked, name) else {}
        )
    return options | best.options


def _largest_batch(
    workload: Workload, attempt: Attempt, known: Estimate, progress: Callable[[str], None]
) -> tuple[int | None, bool]:
    """For one layout. Also whether the limit was closed in on, to within a sixteenth."""
    if not (own := workload.batch_size):
        return None, False
    attempt = replace(attempt, options=known.options)
    fits, fails = (own, math.inf) if known.is_accepted else (0, own)
    size, estimate, ample = own, known, max(_AMPLE_FACTOR * own, _AMPLE_BATCH)
    for _ in range(_MOST_BATCH_TRIALS):
        if fails - fits <= max(1, fits // 16) or fits == ample:
            break
        size = int(min(max(_extrapolate(size, estimate), fits + max(1, fits // 16)), fails - 1, ample))
        progress(f"Trying: a batch of {size}")
        try:
            estimate = run_trial(workload, attempt, size)
        except (RuntimeError, ValueError, IndexError, AssertionError):  # the script fixes the size somewhere
            return None, False
        fits, fails = (size, fails) if estimate.is_accepted else (fits, size)
    return fits, fails - fits <= max(1, fits // 16)


def _extrapolate(size: int, estimate: Estimate) -> float:
    gpu = estimate.fullest
    growing = sum(share for use, share in gpu.uses.items() if use not in _STATE)
    needed = gpu.peak_reserved if gpu.fullness > 1 else gpu.peak_needed
    return size * (1 + (gpu.memory - gpu.context - needed) / max(1.04 * growing, 1))


def _what_sets_the_peak(best: Estimate) -> str:
    gpu = best.fullest
    state = sum(share for use, share in gpu.uses.items() if use in _STATE)
    if 2 * state > gpu.peak_allocated:
        return f"The peak is set by weights, gradients and optimizer state: {format_bytes(state)} on one GPU."
    # With its fp32 copy, its gradient and what a loss makes of it, one tensor takes several times its size.
    if best.largest_output and 12 * best.largest_output[1] > gpu.peak_allocated - state:
        layer, size = best.largest_output
        return (
            f"The peak is set by one layer, which no layout divides: the output of {layer}, takes {format_bytes(size)}."
        )
    return f"The peak is set by activations and temporaries: {format_bytes(gpu.peak_allocated - state)} on one GPU."


def _smallest_change(best: Estimate, largest_batch: int | None) -> str:
    gpu = best.fullest
    needed = gpu.peak_reserved + gpu.context
    size = f"{math.ceil(needed / GIB)} GiB" if needed > GIB else format_bytes(needed)
    larger = f"GPUs of {'more than ' * best.is_lower_bound}{size}"
    if largest_batch:
        return f"It would fit with a batch of {largest_batch} (accumulate to make up the rest), or on {larger}."
    if 2 * sum(share for use, share in gpu.uses.items() if use in _STATE) > gpu.peak_allocated:
        return f"It needs at least {math.ceil(gpu.fullness)} times as many GPUs, or {larger}."
    smaller = "input, since not even a batch of 1 fits" if largest_batch == 0 else "batch"
    return f"It needs {larger}, or a smaller {smaller}."


def _on_gaps(best: Estimate) -> list[str]:
    if best.is_lower_bound or any(gpu.peak_allocated + gpu.context > 0.9 * gpu.memory for gpu in best.gpus):
        return []
    return ["The excess is gaps between blocks. Plan and train with PYTORCH_ALLOC_CONF=expandable_segments:True."]
