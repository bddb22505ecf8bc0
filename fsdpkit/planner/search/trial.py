"""Try one layout: apply the real runtime to a copy of the model, and train it for two steps."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.plan.estimate import Estimate, GpuEstimate, Part
from fsdpkit.planner.layout import choose_layout
from fsdpkit.planner.search.workload import Workload, copy_to_cpu, return_loose_tensors_to_gpu
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.parallel_model import ParallelModel
from fsdpkit.simulator.cuda.memory import accounting
from fsdpkit.simulator.hardware import Gpu
from fsdpkit.structure.holders import stage_of
from fsdpkit.structure.paths import abbreviate, summarise

_STEPS = 2  # the second has optimizer state, and buffers from the first
_POINTS = 240  # of a timeline


@dataclass(frozen=True)
class Attempt:
    title: str
    options: dict[str, Any]  # over the recipe's
    gpus: tuple[Gpu, ...]  # of one rank
    ranks: int
    ranks_per_machine: int


def run_trial(workload: Workload, attempt: Attempt, batch_size: int | None = None, gives_up: bool = False) -> Estimate:
    """Rank 0 stands for all: it holds the largest shards. One that `gives_up` stops when a GPU is overdrawn."""
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(attempt.ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    os.environ["LOCAL_WORLD_SIZE"] = str(attempt.ranks_per_machine)
    model, batch = copy_to_cpu(workload.model), workload.batch_of(batch_size)
    memories = accounting.start_afresh(attempt.gpus)
    devices = [torch.device("cuda", index) for index in range(len(attempt.gpus))]
    example = workload.example(batch) if attempt.options["parallelism"] == "split" else None
    preferences = replace(workload.preferences, **attempt.options, example=example)
    assert preferences.precision
    layout = choose_layout(
        model, preferences, preferences.precision, "", devices[0], attempt.ranks_per_machine, devices
    )
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    parts, options = _parts(layout.plan, sizes), attempt.options | _placement(layout.plan)
    outputs = _watch_outputs(model)
    return_loose_tensors_to_gpu(model)
    marks: list[int] = []
    for _ in _train(workload, model, layout.apply(model), batch, memories, marks):
        if gives_up and any(each.free_bytes < 0 for each in memories):
            gpus = tuple(_gpu_estimate(each, 0, next(accounting.clock)) for each in memories)
            return Estimate(attempt.title, options, attempt.ranks, gpus, is_lower_bound=True, parts=parts)

    start, end = marks[0], marks[-1]
    return Estimate(
        attempt.title,
        options,
        attempt.ranks,
        tuple(_gpu_estimate(each, start, end) for each in memories),
        parts=parts,
        phases=tuple(
            (name, (mark - start) / (end - start))
            for name, mark in zip(("forward", "backward", "optimizer"), marks[1:], strict=True)
        ),
        largest_output=max(outputs.items(), key=lambda item: item[1], default=None),
    )


def _train(
    workload: Workload,
    model: nn.Module,
    applied: ParallelModel,
    batch: Any,
    memories: Sequence[accounting.Memory],
    marks: list[int],
) -> Iterator[None]:
    """Pauses after each forward. `marks` gets the moments at which the last step began and its phases ended."""
    optimizers = workload.optimizers(model)
    scaler = torch.amp.GradScaler(enabled=applied.plan.precision == "fp16", init_scale=1.0)
    held = None  # as a script's variables do, this lives until the next forward has ended
    for _ in range(_STEPS):
        for each in memories:
            each.history = [(0, each.allocator.allocated)]
        marks[:] = [next(accounting.clock)]
        on_gpu = map_tensors(lambda tensor: tensor.cuda(), batch)
        loss, held = workload.step(model, on_gpu, lambda function, *args: applied.step("step", function, args, {}))
        if loss is None:
            raise ValueError("nothing that the model returns has a gradient")
        yield
        model.zero_grad()
        marks.append(next(accounting.clock))
        scaler.scale(loss).backward()
        marks.append(next(accounting.clock))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if not workload.keeps_gradients:
            model.zero_grad()
        marks.append(next(accounting.clock))
    del held


def _gpu_estimate(state: accounting.Memory, start: int, end: int) -> GpuEstimate:
    usage, history = state.usage(), state.history or []
    highest: dict[int, int] = {}
    latest: dict[int, int] = {}
    for moment, allocated in history:
        point = max(0, moment - start) * _POINTS // (end - start)
        highest[point], latest[point] = max(allocated, highest.get(point, 0)), allocated
    timeline, level = [], 0
    for point in range(_POINTS):
        timeline.append(highest.get(point, level))
        level = latest.get(point, level)
    uses = {use.value: size for use, size in usage.uses.items()}
    gpu = usage.gpu
    return GpuEstimate(
        gpu.memory,
        gpu.context_bytes,
        usage.peak_allocated,
        usage.peak_reserved,
        uses,
        tuple(timeline),
        state.peak_pinned_down,
    )


def _watch_outputs(model: nn.Module) -> dict[str, int]:
    """Fills with the size of each layer's output, for saying what sets a peak."""
    sizes: dict[str, int] = {}
    kinds: set[tuple[Any, ...]] = set()
    for path, module in model.named_modules():
        # Blocks are alike, so one of each is enough.
        kind = (
            *(name for name in path.split(".") if not name.isdecimal()),
            *(p.shape for p in module.parameters(False)),
        )
        if not any(module.children()) and kind not in kinds:
            kinds.add(kind)

            def note(_module: nn.Module, _args: Any, output: Any, path: str = path) -> None:
                for tensor in find_tensors(output, objects_deep=0):
                    sizes[f"`{path or type(model).__name__}`, {list(tensor.shape)}"] = tensor.nbytes

            module.register_forward_hook(note)
    return sizes


def _parts(plan: Plan | SplitPlan, sizes: dict[str, int]) -> tuple[Part, ...]:
    if isinstance(plan, Plan):
        return tuple(
            Part(f"unit {number}", summarise(abbreviate(unit.modules)), sum(sizes[name] for name in unit.parameters))
            for number, unit in enumerate(plan.units)
        )
    counts: Counter[int] = Counter()
    for name, size in sizes.items():
        counts[stage_of(name.rpartition(".")[0], dict(plan.placement))] += size
    return tuple(Part(f"stage {i}", ", ".join(paths), counts[i]) for i, paths in enumerate(_by_stage(plan)))


def _by_stage(plan: SplitPlan) -> list[list[str]]:
    return [abbreviate(path for path, own in plan.placement if own == stage) for stage in range(plan.gpus)]


def _placement(plan: Plan | SplitPlan) -> dict[str, Any]:
    """Written out, so that the plan holds without the example that it was found with."""
    if isinstance(plan, Plan) or plan.gpus == 1:
        return {}
    return {"placement": {path: stage for stage, paths in enumerate(_by_stage(plan)) for path in paths}}
