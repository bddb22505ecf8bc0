"""Make `copy.deepcopy` of a sharded model, or of a part of one, give another that is sharded the same way."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fsdpkit.plan.decisions import Plan
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.deferred_reads import defer_read
from fsdpkit.runtime.common.initialisation import empty_like
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.shards import local
from fsdpkit.runtime.fsdp.tensors.tensor import marks_of
from fsdpkit.runtime.fsdp.units import Unit
from fsdpkit.structure.paths import lineage

_REPLACED = "_fsdpkit_replaced"
_ABSENT = Ellipsis  # which stays itself in a copy or a pickle

Apply = Callable[[nn.Module, Plan, torch.device], object]


@contextmanager
def left_out_of_copies(model: nn.Module) -> Iterator[None]:
    """Note the attributes that are set on the modules in here. They are bound to this model, not to a copy."""
    before = {module: dict(vars(module)) for module in model.modules()}
    yield
    for module, earlier in before.items():
        changed = [name for name, value in vars(module).items() if earlier.get(name, _ABSENT) is not value]
        for name in changed:
            vars(module).setdefault(_REPLACED, {_REPLACED: _ABSENT}).setdefault(name, earlier.get(name, _ABSENT))


def allow_copying(module: nn.Module, path: str, sharded: ShardedModel, apply: Apply) -> None:
    vars(module)["__deepcopy__"] = partial(_copy, module, path, sharded, apply)


def _copy(module: nn.Module, path: str, sharded: ShardedModel, apply: Apply, memo: dict[int, Any]) -> nn.Module:
    """A collective. The copy starts on the meta device, so that no rank ever holds it whole."""
    wait_for_all_ranks()
    with _as_plain(module):
        weights = {name: weight for name, weight in module.named_parameters() if sharded.manages(weight)}
        memo.update({id(weight): empty_like(weight, "meta") for weight in weights.values()})
        duplicate = copy.deepcopy(module, memo)

    def read(state: dict[str, Any]) -> None:
        for name, tensor in state.items():
            local(tensor).copy_(local(weights[name]))

    for name in weights:
        defer_read(duplicate, name, read, name)
    for name, weight in weights.items():
        vars(duplicate.get_parameter(name)).update(marks_of(weight))
    apply(duplicate, _plan_of_part(sharded, path, weights), sharded.device)
    return duplicate


@contextmanager
def _as_plain(model: nn.Module) -> Iterator[None]:
    states = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module, state in states.items():
            table = torch_private.parameter_table(module)
            for name, earlier in state.get(_REPLACED, {}).items():
                vars(module).pop(name, None)
                if earlier is not _ABSENT:
                    vars(module)[name] = earlier
            torch_private.set_parameter_table(module, dict(dict.items(table)))
        yield
    finally:
        for module, state in states.items():
            vars(module).update(state)


def _plan_of_part(sharded: ShardedModel, path: str, weights: dict[str, nn.Parameter]) -> Plan:
    plan, names = sharded.plan, {id(weight): name for name, weight in weights.items()}

    def held(unit: Unit) -> tuple[str, ...]:
        return tuple(names[id(weight.parameter)] for weight in unit.weights if id(weight.parameter) in names)

    def inside(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(other.removeprefix(path).lstrip(".") for other in paths if path in lineage(other))

    units = [
        dataclasses.replace(unit, modules=inside(unit.modules) or ("",), parameters=held(live))
        for unit, live in zip(plan.units, sharded.units, strict=True)
    ]
    return dataclasses.replace(
        plan,
        units=tuple(unit for unit in units if unit.parameters),
        replicated=held(sharded.replicas),
        fp32_modules=inside(plan.fp32_modules),
        checkpointed=inside(plan.checkpointed),
    )
