"""What was really applied to a model, read from the live model."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import MIB
from fsdpkit.runtime.distributed.ranks import rank_and_count
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.units import Unit
from fsdpkit.runtime.parallel_model import find_parallel
from fsdpkit.runtime.placement.model import SplitModel
from fsdpkit.structure.norms import find_norms
from fsdpkit.structure.paths import abbreviate
from fsdpkit.structure.weights import find_ties

_MOST_ROWS = 12
_WIDTH = 100


@dataclass(frozen=True)
class UnitDescription:
    modules: tuple[str, ...]
    parameters: tuple[str, ...]
    elements: int
    device: torch.device  # where this rank's share is stored
    stored: tuple[torch.dtype, ...]
    gathered: torch.dtype


@dataclass(frozen=True)
class StageDescription:
    modules: tuple[str, ...]
    parameters: tuple[str, ...]
    elements: int
    device: torch.device
    stored: tuple[torch.dtype, ...]


@dataclass(frozen=True, repr=False)
class _Common:
    model: str
    precision: str
    ranks: int
    device: torch.device
    norms: tuple[tuple[str, str], ...]  # path and class
    norm_dtypes: tuple[torch.dtype, ...]  # of their weights and statistics
    ties: tuple[tuple[str, ...], ...]
    fp32_modules: tuple[str, ...]
    checkpointed: tuple[str, ...]
    reasons: tuple[str, ...]

    def _notes(self) -> list[str]:
        norms = [f"{count} {kind}" for kind, count in Counter(kind for _, kind in self.norms).items()]
        facts = {
            f"Norms in {_dtypes(self.norm_dtypes) or 'float32'}": norms,
            "Tied": [" = ".join(names) for names in self.ties],
            "Outside autocast": abbreviate(self.fp32_modules),
            "Activation checkpointing": abbreviate(self.checkpointed),
        }
        return [*(f"{title}: {_shorten(items)}" for title, items in facts.items() if items), *self.reasons]


@dataclass(frozen=True, repr=False)
class SplitDescription(_Common):
    """Of a split or replicated model. Print it for a table."""

    stages: tuple[StageDescription, ...]
    placement: dict[str, int]  # as the recipe's option takes it

    def __repr__(self) -> str:
        elements = sum(stage.elements for stage in self.stages)
        layout = f"split into {len(self.stages)} stages" if len(self.stages) > 1 else "replicated"
        rows = [("stage", "parameters", "device", "stored", "holds")] + [
            (str(index), f"{s.elements:,}", str(s.device), _dtypes(s.stored), _shorten(abbreviate(s.modules) or ["-"]))
            for index, s in enumerate(self.stages)
        ]
        title = (
            f"fsdpkit: {self.model}, {elements:,} parameters, {layout}, "
            f"{self.ranks} {'copies' if self.ranks > 1 else 'copy'} in {self.precision}"
        )
        return "\n  ".join([title, *_aligned(rows, numbers=2), *self._notes()])


@dataclass(frozen=True, repr=False)
class Description(_Common):
    """Of a sharded model. Print it for a table."""

    shard_ranks: int  # those that share one copy
    backend: str
    units: tuple[UnitDescription, ...]
    replicated: UnitDescription

    def __repr__(self) -> str:
        elements = sum(unit.elements for unit in (*self.units, self.replicated))
        lines = [
            f"fsdpkit: {self.model}, {elements:,} parameters, sharded with FSDP2 over {self.ranks} "
            f"rank{'s' * (self.ranks > 1)} ({self.device.type}, {self.backend}) in {self.precision}",
            *self._table(),
        ]
        return "\n  ".join([*lines, *self._notes()])

    def _table(self) -> list[str]:
        rows = [("unit", "parameters", "MiB whole", "device", "stored", "gathered", "holds")]
        rows += [_row(str(index), unit, abbreviate(unit.modules)) for index, unit in enumerate(self.units)]
        if len(self.units) > _MOST_ROWS:
            rows[_MOST_ROWS // 2 : -_MOST_ROWS // 3] = [("...", "", "", "", "", "", "")]
        if self.replicated.parameters:
            holds = f"{len(self.replicated.parameters)} norm weights, gains and scalars, whole on every rank"
            rows.append(_row("-", self.replicated, [holds]))
        return _aligned(rows, numbers=3)


def describe(model: nn.Module) -> Description | SplitDescription:
    """The units or stages, devices and dtypes of a model that a recipe was applied to. Not a collective."""
    found = find_parallel(model)
    if len(found) > 1:
        raise FsdpkitError(f"{type(model).__name__} holds {len(found)} models with recipes. Describe each by itself.")
    if not found:
        raise FsdpkitError(
            f"No recipe has been applied to {type(model).__name__}. Describe it after recipe.apply(model) or "
            "accelerator.prepare(model), or once the Trainer has started."
        )
    applied, plan = found[0], found[0].plan
    norms = find_norms(model)
    norm_state = [t for norm in norms.values() for t in (*norm.parameters(), *norm.buffers()) if t.is_floating_point()]
    common = _Common(
        model=type(model).__name__,
        precision=plan.precision,
        ranks=rank_and_count()[1],
        device=applied.device,
        norms=tuple((path, type(norm).__name__) for path, norm in norms.items()),
        norm_dtypes=_distinct(norm_state),
        ties=tuple(find_ties(model)),
        fp32_modules=plan.fp32_modules,
        checkpointed=plan.checkpointed,
        reasons=plan.reasons,
    )
    if isinstance(applied, SplitModel):
        return SplitDescription(**vars(common), stages=_stages(model, applied), placement=dict(applied.plan.placement))
    assert isinstance(applied, ShardedModel)
    return _describe_sharded(applied, common)


def _stages(model: nn.Module, split: SplitModel) -> tuple[StageDescription, ...]:
    stages = []
    for index, device in enumerate(split.devices):
        modules = [module for module, placement in split.modules.items() if placement.stage == index]
        own = {weight for module in modules for weight in module.parameters(recurse=False)}
        weights = {name: weight for name, weight in model.named_parameters() if weight in own}
        stages.append(
            StageDescription(
                modules=tuple(path or "(root)" for path, stage in split.plan.placement if stage == index),
                parameters=tuple(weights),
                elements=sum(weight.numel() for weight in weights.values()),
                device=next((weight.device for weight in weights.values()), device),
                stored=_distinct(weights.values()),
            )
        )
    return tuple(stages)


def _describe_sharded(sharded: ShardedModel, common: _Common) -> Description:
    plan = sharded.plan

    def unit(modules: tuple[str, ...], live: Unit) -> UnitDescription:
        names, weights = tuple(each.name for each in live.weights), [each.parameter for each in live.weights]
        device = weights[0].device if weights else sharded.device
        return UnitDescription(modules, names, sum(w.numel() for w in weights), device, _distinct(weights), live.dtype)

    return Description(
        **vars(common),
        shard_ranks=plan.shard_ranks,
        backend=dist.get_backend(),
        units=tuple(unit(planned.modules, live) for planned, live in zip(plan.units, sharded.units, strict=True)),
        replicated=unit((), sharded.replicas),
    )


def _aligned(rows: Sequence[Sequence[str]], numbers: int) -> list[str]:
    """The first `numbers` columns go to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column < numbers else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _row(label: str, unit: UnitDescription, holds: list[str]) -> tuple[str, str, str, str, str, str, str]:
    whole = f"{unit.elements * unit.gathered.itemsize / MIB:,.1f}"
    dtypes = _dtypes(unit.stored), _dtypes([unit.gathered])
    return label, f"{unit.elements:,}", whole, str(unit.device), *dtypes, _shorten(holds)


def _distinct(tensors: Iterable[torch.Tensor]) -> tuple[torch.dtype, ...]:
    return tuple(dict.fromkeys(tensor.dtype for tensor in tensors))


def _dtypes(dtypes: Iterable[torch.dtype]) -> str:
    return "/".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _shorten(items: list[str]) -> str:
    return textwrap.shorten(", ".join(items), max(_WIDTH, len(items[0]) + 5), placeholder=" ...")
