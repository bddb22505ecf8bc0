"""Try layouts from the cheapest to the dearest, until one fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import MIB
from fsdpkit.plan.estimate import Estimate, GpuEstimate
from fsdpkit.planner.search.request import Request
from fsdpkit.planner.search.trial import Attempt, run_trial
from fsdpkit.planner.search.workload import Workload
from fsdpkit.planner.sharding import choose_blocks

_LARGEST_UNIT = 32 * MIB
_UNITS_IN_A_GPU = 256  # so that gathering, with its copies, takes a few percent of a small GPU at most


class Ladder:
    def __init__(self, request: Request, workload: Workload, progress: Callable[[str], None]) -> None:
        self.tried: list[tuple[Attempt, Estimate]] = []
        self._request, self._workload, self._progress = request, workload, progress
        self._preferences, self._gpus = workload.preferences, request.cluster.gpus
        self._ranks = request.ranks or request.cluster.ranks
        self._smallest = min(self._gpus[: self._ranks], key=lambda gpu: gpu.memory)
        self._blocks = len(choose_blocks(workload.model, self._preferences))
        self._count = sum(weight.numel() for weight in workload.model.parameters())
        self._state = _least_state(workload)

    def climb(self) -> tuple[Attempt, Estimate] | None:
        """The first that fits. At launch, a tight one gives way to a roomy one, but not at the cost of processes."""
        tight = None
        for attempt, estimate in self._rungs():
            if tight and tight[0].ranks == self._ranks != attempt.ranks:
                break
            if self._suffices(estimate):
                return attempt, estimate
            tight = tight or ((attempt, estimate) if estimate.is_accepted else None)
        return tight

    @property
    def _has_answer(self) -> bool:
        return any(estimate.is_accepted for _, estimate in self.tried)

    def _suffices(self, estimate: Estimate) -> bool:
        return estimate.verdict == "fits" if self._request.at_launch else estimate.is_accepted

    def _rungs(self) -> Iterator[tuple[Attempt, Estimate]]:
        asked, ranks = self._preferences, self._ranks
        layout = "split" if asked.splits else "shard" if asked.shards else asked.parallelism
        if not asked.cpu_offload:
            if layout == "replicate" or (layout == "auto" and ranks == 1):
                yield from self._with_checkpointing(self._on_one_gpu("replicate", parallelism="replicate"), self._state)
            elif layout == "auto":
                yield self._try(self._on_one_gpu("replicate", parallelism="replicate"), self._state)
            if layout == "shard" or (layout == "auto" and ranks > 1):
                yield from self._sharded()
            if layout in ("auto", "split") and not self._has_answer:
                yield from self._split()
        if layout in ("auto", "shard") and asked.cpu_offload is not False and not self._has_answer:
            yield from self._with_checkpointing(self._shard("shard, offloaded to the CPU", ranks, cpu_offload=True), 0)

    def _on_one_gpu(self, title: str, **options: Any) -> Attempt:
        return Attempt(title, options, (self._smallest,), self._ranks, min(self._ranks, len(self._gpus)))

    def _shard(self, title: str, over: int, idle_bytes: int = 0, **options: Any) -> Attempt:
        unit_bytes = min(_LARGEST_UNIT, self._smallest.memory // _UNITS_IN_A_GPU)
        sizes = {"unit_bytes": unit_bytes, "idle_bytes": idle_bytes}
        sizes |= {name: given for name in sizes if (given := getattr(self._preferences, name)) is not None}
        if over != self._ranks or self._ranks > len(self._gpus):
            options["shard_ranks"] = over
        return self._on_one_gpu(title, parallelism="shard", **sizes, **options)

    def _sharded(self) -> Iterator[tuple[Attempt, Estimate]]:
        """Within each machine first, since its links are the fast ones."""
        per_machine = min(self._ranks, len(self._gpus))
        spans = [self._preferences.shard_ranks] if self._preferences.shard_ranks else sorted({per_machine, self._ranks})
        for over in spans:
            name = "shard" if over == self._ranks else f"shard over each {over} ranks"
            gathered = self._count * (4 if self._preferences.precision == "fp32" else 2)
            if self._preferences.idle_bytes is None:
                kept = self._shard(f"{name}, weights kept gathered", over, idle_bytes=-(-4 * self._count // MIB) * MIB)
                # When the last unit is gathered, there may be no gradients yet.
                yield self._try(kept, max(self._state // over, self._state // over // 2 + gathered))
            if over == spans[-1]:
                yield from self._with_checkpointing(self._shard(name, over), self._state // over)
            else:
                yield self._try(self._shard(name, over), self._state // over)

    def _split(self) -> Iterator[tuple[Attempt, Estimate]]:
        """As few stages, and so as many copies, as fit. Unequal GPUs make one copy."""
        count, machines = len(self._gpus), self._request.cluster.machines
        sizes = [
            size for size in range(2, count + 1) if count % size == 0 and (size == count or len(set(self._gpus)) == 1)
        ]
        if wanted := self._preferences.gpus_per_copy:
            if wanted > count:
                raise FsdpkitError(f"The recipe splits the model over {wanted} GPUs, and a machine has {count}.")
            sizes = [wanted]
        for size in sizes or [1] * self._preferences.splits:
            copies = count // size if self._request.ranks != 1 else 1
            title = f"split over {size} GPUs" + f", {copies * machines} copies" * (copies * machines > 1)
            attempt = Attempt(
                title, {"parallelism": "split", "stages": size}, self._gpus[:size], copies * machines, copies
            )
            if size == count or self._request.ranks != 1 or wanted:  # one process has no use for GPUs left over
                share = self._state * self._gpus[0].memory // sum(gpu.memory for gpu in attempt.gpus)
                yield from self._with_checkpointing(attempt, share)

    def _with_checkpointing(self, attempt: Attempt, at_least: int) -> Iterator[tuple[Attempt, Estimate]]:
        """The layout as it is, and then with as few blocks checkpointed as will do."""
        # What a sharded run kept for backward, another layout keeps too.
        sharded = [each.fullest for tried, each in self.tried if tried.title == "shard" and each.gpus]
        activations = sharded[0].uses.get("activations", 0) // len(attempt.gpus) if sharded else 0
        yield (plain := self._try(attempt, at_least, activations))
        may_help = not plain[1].problem and at_least + attempt.gpus[0].context_bytes <= attempt.gpus[0].memory
        if self._preferences.activation_checkpointing is not None or not self._blocks or not may_help:
            return

        def with_blocks(count: int) -> tuple[Attempt, Estimate]:
            title = f"{attempt.title}, {count} of {self._blocks} blocks checkpointed"
            return self._try(
                replace(attempt, title=title, options=attempt.options | {"activation_checkpointing": count}), at_least
            )

        best = with_blocks(self._blocks)
        low, high, failed = 0, self._blocks, plain[1]
        # Each block more costs little time, so go on until there is room to spare.
        while best[1].verdict == "fits" and high - low > 1:
            # What is allocated falls about evenly with each block, until something else sets the peak.
            gpu = min(best[1].gpus, key=lambda gpu: gpu.room)
            room, excess = gpu.room, _allocated(failed) - gpu.peak_allocated
            count = min(max(high - int((high - low) * room / max(excess, 1)), low + 1), high - 1)
            if (trial := with_blocks(count))[1].verdict == "fits":
                best, high = trial, count
            else:
                low, failed = count, trial[1]
        yield best

    def _try(self, attempt: Attempt, state: int, activations: int = 0) -> tuple[Attempt, Estimate]:
        """It is not run if the least that it could need of either kind is too much."""
        gpu, estimate = attempt.gpus[0], Estimate(attempt.title, attempt.options, attempt.ranks)
        at_least = max(state, activations * (len(set(attempt.gpus)) == 1))
        if at_least + gpu.context_bytes > gpu.memory:
            use = "weights, gradients and optimizer state" if at_least == state else "activations"
            bound = GpuEstimate(gpu.memory, gpu.context_bytes, at_least, at_least, {use: at_least})
            estimate = replace(estimate, gpus=(bound,), is_lower_bound=True)
        else:
            self._progress(f"Trying: {attempt.title}")
            try:
                estimate = run_trial(self._workload, attempt, gives_up=self._request.at_launch)
            except FsdpkitError as error:  # this layout cannot take the model; another may
                estimate = replace(estimate, problem=str(error))
        self.tried.append((attempt, estimate))
        return attempt, estimate


def _allocated(estimate: Estimate) -> int:
    return estimate.fullest.peak_allocated if estimate.gpus else 0


def _least_state(workload: Workload) -> int:
    """What the weights take with their gradients and Adam's moments, if every one that trains gets a gradient."""
    moments = {
        id(weight): 8 * isinstance(optimizer, torch.optim.Adam)
        for optimizer in workload.optimizers(workload.model)
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    return sum(
        weight.numel() * (8 + moments.get(id(weight), 0) if weight.requires_grad else weight.element_size())
        for weight in workload.model.parameters()
    )
