"""Read the code that built a model on the meta device, for what it did there that has left no trace.

Torch counts most writes to a meta tensor, and a count that is too high shows a lost initialisation. It does not count
a write through `.data`, an initialiser that returns early on the meta device, or a weight that was replaced. Nor does
a tied weight say which module made it. So the bytecode of the constructors is read, and that of the script up to the
line that applies the recipe, with the script's functions that they name.
"""

import dis
import inspect
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn

from fsdpkit.structure.initialisers import FILLS, INITIALISER_NAMES, own_bases

_SKIPPED_ON_META = {"trunc_normal_", "orthogonal_", "sparse_"}
_EDITS = {"copy_", "mul_", "div_", "add_"}
_WEIGHTS = {"weight", "bias"}
_NOT_THE_SCRIPTS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
    "<frozen",
)


@dataclass(frozen=True)
class _Line:
    function: str
    names: frozenset[str]
    stores: tuple[tuple[str, str], ...]  # for `a.b.c = ...`, ("b", "c")

    @property
    def writes_unseen(self) -> bool:
        names = self.names
        is_data_write = "data" in names and (names & FILLS or (names & _EDITS and names & _WEIGHTS))
        is_replaced = "Parameter" in names and any(o != "self" and name in _WEIGHTS for o, name in self.stores)
        is_assigned = any(owner in _WEIGHTS and name == "data" for owner, name in self.stores)
        return bool(names & _SKIPPED_ON_META or is_data_write or is_replaced or is_assigned)


@dataclass(frozen=True)
class BuildingCode:
    unseen_writer: str | None  # a function that seems to set weights without torch's counting it
    given_a_tie: frozenset[str]  # the attribute names of modules whose own weight was replaced by another's


def read_building_code(model: nn.Module) -> BuildingCode:
    seen: set[CodeType] = set()
    lines: list[_Line] = []
    for kind in {type(module) for module in model.modules()}:
        methods = {name: value for base in reversed(own_bases(kind)) for name, value in vars(base).items()}
        for constructor in (vars(base).get("__init__") for base in own_bases(kind)):
            if inspect.isfunction(constructor):
                lines += _lines_of(inspect.unwrap(constructor), methods, seen)
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        if not frame.f_code.co_filename.startswith(_NOT_THE_SCRIPTS):
            so_far = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
            lines += _read(frame.f_code, so_far, frame.f_globals | dict(frame.f_locals), {}, seen)
    tie_lines = (line for line in lines if "Parameter" not in line.names)
    return BuildingCode(
        next((line.function for line in lines if line.writes_unseen), None),
        frozenset(owner for line in tie_lines for owner, name in line.stores if name in _WEIGHTS),
    )


def _lines_of(function: Any, methods: Mapping[str, Any], seen: set[CodeType]) -> Iterator[_Line]:
    codes = [function.__code__]
    for code in codes:
        if code not in seen:
            seen.add(code)
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            yield from _read(code, dis.get_instructions(code), function.__globals__, methods, seen)


def _read(
    code: CodeType,
    instructions: Iterable[dis.Instruction],
    variables: Mapping[str, Any],
    methods: Mapping[str, Any],
    seen: set[CodeType],
) -> Iterator[_Line]:
    numbers = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for _, group in groupby(instructions, key=lambda each: numbers.get(each.offset)):
        steps = [each for each in group if each.opname != "EXTENDED_ARG"]
        loads = [each for each in steps if each.opname.startswith("LOAD_") and each.opname != "LOAD_CONST"]
        stores = [(_names(a)[-1], b.argval) for a, b in pairwise(steps) if b.opname == "STORE_ATTR"]
        yield _Line(code.co_name, frozenset(name for each in loads for name in _names(each)), tuple(stores))
        for each in loads:
            is_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD")
            for name in _names(each):
                found = (methods if is_attribute else variables).get(name)
                is_run_again = is_attribute and name in INITIALISER_NAMES
                if inspect.isfunction(found) and not is_run_again and (is_attribute or _is_the_scripts(found)):
                    yield from _lines_of(inspect.unwrap(found), methods, seen)


def _names(instruction: dis.Instruction) -> list[str]:
    """Newer Pythons load two variables with one instruction."""
    value = instruction.argval
    return [str(name) for name in value] if isinstance(value, tuple) and value else [str(value)]


def _is_the_scripts(function: Any) -> bool:
    return not inspect.unwrap(function).__code__.co_filename.startswith(_NOT_THE_SCRIPTS)
