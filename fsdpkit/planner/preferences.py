"""The options of a recipe. Each is declared here, once, and checked when the recipe is made."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from fsdpkit.errors import FsdpkitError, nearest
from fsdpkit.plan.precision import PRECISIONS, Precision
from fsdpkit.plan.saved import SavedPlan, read_plan
from fsdpkit.planner.options import flag, gpus_of_modules, number, one_of, option, options_of, selectors
from fsdpkit.structure.paths import Selector

Family = Literal["auto", "transformer", "convnet"]
Parallelism = Literal["auto", "shard", "split", "replicate"]

_BYTES = number(0, "Give a number of bytes, like 64 * 2**20")


@dataclass(frozen=True)
class Preferences:
    """What the user asked for. `None` leaves a choice to fsdpkit."""

    family: Family = "auto"
    precision: Precision | None = option(
        '`"bf16"`, `"fp16"` or `"fp32"`',
        "The Trainer or Accelerator decides. `apply` takes bf16 on a GPU that has it, else fp32",
        one_of(PRECISIONS),
    )
    parallelism: Parallelism = option(
        '`"auto"`, `"shard"`, `"split"` or `"replicate"`',
        "Planned, or else sharded",
        one_of(get_args(Parallelism)),
        default="auto",
    )
    example: Any = option(
        "One batch of `forward`'s inputs, so that activations are counted: a tensor, a tuple or a dict",
        "The framework's first batch, if there is one",
        in_plan_file=False,
        compare=False,
        repr=False,
    )
    placement: Mapping[Selector, int] | None = option(
        "A dict from modules to GPUs, counted within one copy", "Planned", gpus_of_modules, layout="split", hash=False
    )
    blocks: Sequence[Selector] = option(
        "Modules to treat as blocks. They replace the detected blocks that they overlap",
        "Detected",
        selectors,
        default=(),
    )
    keep_fp32: Sequence[Selector] = option(
        "Modules to gather in fp32 and run outside autocast", "None", selectors, default=()
    )
    activation_checkpointing: bool | int | None = option(
        "`True` runs every block again in backward; a number, that many from the first",
        "Planned, or else off",
        number(0, "Use True, False, None or a number of blocks", or_bool=True),
    )
    cpu_offload: bool | None = option(
        "`True` keeps shards, gradients and optimizer state in RAM", "Planned, or else off", flag, layout="shard"
    )
    plan: Any = option("A plan file, which sets the other options", "None", in_plan_file=False, hash=False)
    unit_bytes: int | None = option(
        "Blocks are merged up to this many bytes of fp32 weights", "32 MiB", _BYTES, layout="shard"
    )
    idle_bytes: int | None = option(
        "How much may stay gathered while not in use. `0` uses the least memory",
        "256 MiB for a transformer, 1 GiB for a convnet",
        _BYTES,
        layout="shard",
    )
    shard_ranks: int | None = option(
        "How many neighbouring ranks share one copy of the model",
        "One machine's, if that fits",
        number(1, "Give a number of ranks, like 8"),
        layout="shard",
    )
    stages: int | None = option(
        "How many GPUs one copy is split over",
        "All that the rank has",
        number(1, "Give a number of GPUs, like 8"),
        layout="split",
    )
    micro_batches: int | None = option(
        "How many parts a batch is cut into, so that stages work at the same time",
        "1",
        number(1, "Give a number of parts, like 8"),
        layout="split",
    )

    def __post_init__(self) -> None:
        if self.plan is not None:
            self._take_options_from_plan()
        one_of(get_args(Family))("family", self.family)
        defaults = {each.name: each.default for each in fields(self)}
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            object.__setattr__(self, name, defaults[name] if value is None else declared.check(name, value))
        if self.placement and self.stages is not None and (last := max(self.placement.values())) >= self.stages:
            raise FsdpkitError(f"placement= names GPU {last}, but stages={self.stages}. GPUs are counted from 0.")
        self._refuse_options_of_other_layouts()

    def _take_options_from_plan(self) -> None:
        plan = getattr(self.plan, "plan", self.plan)  # what make_plan returns has one
        if isinstance(plan, str | os.PathLike):
            plan = read_plan(plan)
        if not isinstance(plan, SavedPlan):
            raise FsdpkitError(f"plan= takes the path of a file from `fsdpkit plan --save`, not {plan!r:.80}.")
        object.__setattr__(self, "plan", plan)
        for name, planned in plan.options.items():
            if name not in (known := [each for each, declared in OPTIONS.items() if declared.in_plan_file]):
                raise FsdpkitError(f"Cannot use the plan: there is no option {name!r}. {nearest(name, known)}")
            given = getattr(self, name)
            if given not in (None, "auto", ()) and given != (tuple(planned) if isinstance(planned, list) else planned):
                raise FsdpkitError(f"The plan has {name}={planned!r}, and the recipe {given!r}. Set it in one place.")
            object.__setattr__(self, name, planned)

    @property
    def shards(self) -> bool:
        """Whether sharding was named, or an option that only it has."""
        options = (getattr(self, name) for name, declared in OPTIONS.items() if declared.layout == "shard")
        return self.parallelism == "shard" or any(value is not None and value is not False for value in options)

    @property
    def splits(self) -> bool:
        return self.parallelism == "split" or self.placement is not None or self.stages is not None

    @property
    def gpus_per_copy(self) -> int | None:
        """Of a split. None leaves it all that there are."""
        return self.stages or (max(self.placement.values()) + 1 if self.placement else None)

    def _refuse_options_of_other_layouts(self) -> None:
        layout = "split" if self.splits and self.parallelism == "auto" else self.parallelism
        for name, declared in OPTIONS.items():
            value, needed = getattr(self, name), declared.layout
            if needed and value is not None and value is not False and needed != layout.replace("auto", "shard"):
                raise FsdpkitError(
                    f"{name}= is for parallelism={needed!r}, and this recipe's is {layout!r}. Change one of the two."
                )


OPTIONS = options_of(Preferences)
