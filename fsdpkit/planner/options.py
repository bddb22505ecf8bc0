"""How a recipe's option is declared, and what follows from that: its checks, its help and its row in the manual."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch import nn

from fsdpkit.errors import FsdpkitError, nearest
from fsdpkit.structure.paths import Selector

# Takes the option's name and its value, which is not None. Returns the value in its one form, or refuses it.
Check = Callable[[str, Any], Any]

# How Lightning, Accelerate and torch spell the precisions, to suggest ours.
_OTHER_SPELLINGS = {
    "bf16": ("bf16-mixed", "bfloat16", "torch.bfloat16"),
    "fp16": ("16", "16-mixed", "half", "float16", "torch.float16"),
    "fp32": ("32", "32-true", "no", "float32", "torch.float32"),
}


@dataclass(frozen=True)
class Option:
    values: str  # what may be given and what it does, in Markdown
    unset: str  # what happens otherwise
    check: Check
    layout: Literal["shard", "split"] | None  # the only one that has it
    in_plan_file: bool


def option(
    values: str,
    unset: str,
    check: Check = lambda _name, value: value,
    *,
    default: Any = None,
    layout: Literal["shard", "split"] | None = None,
    in_plan_file: bool = True,
    **settings: Any,
) -> Any:
    """A dataclass field. `settings` are `dataclasses.field`'s."""
    return field(default=default, metadata={"option": Option(values, unset, check, layout, in_plan_file)}, **settings)


def options_of(kind: Any) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(kind) if "option" in each.metadata}


def help_text(kind: Any) -> str:
    """The `Args:` section of a docstring."""
    lines = [f"    {name}: {each.values}. Unset: {each.unset}." for name, each in options_of(kind).items()]
    return "\n".join(["Args:", *lines])


def markdown_table(kind: Any) -> str:
    rows = [f"| `{name}` | {o.values} | {o.unset} | {o.layout or 'any'} |" for name, o in options_of(kind).items()]
    return "\n".join(["| Option | Values | Unset | Layout |", "|---|---|---|---|", *rows])


def one_of(choices: Sequence[str]) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            known = [choice for choice in choices if str(value) in _OTHER_SPELLINGS.get(choice, ())]
            raise FsdpkitError(
                f"{name}={value!r} is not valid. {nearest(str(value), known or choices)} "
                f"The choices are {', '.join(map(repr, choices))}."
            )
        return value

    return check


def number(least: int, remedy: str, or_bool: bool = False) -> Check:
    def check(name: str, value: Any) -> Any:
        if type(value) not in ((int, bool) if or_bool else (int,)) or value < least:
            raise FsdpkitError(f"{name}={value!r} is not valid. {remedy}.")
        return value

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise FsdpkitError(f"{name}={value!r} is not valid. Use True, False or None.")
    return value


def selectors(name: str, given: Any) -> tuple[Selector, ...]:
    many = isinstance(given, Iterable) and not isinstance(given, str | nn.Module)
    found: tuple[Any, ...] = tuple(given) if many else (given,)
    for selector in found:
        if not isinstance(selector, str) and not (isinstance(selector, type) and issubclass(selector, nn.Module)):
            raise FsdpkitError(
                f"{name}= takes module classes and paths such as 'encoder.layers.*', "
                f"but was given an object of type {type(selector).__name__}."
            )
    return found


def gpus_of_modules(name: str, given: Any) -> dict[Selector, int]:
    if not isinstance(given, Mapping) or not given:
        raise FsdpkitError(f"{name}={given!r:.80} is not valid. Give a dict like {{'encoder': 0, 'decoder': 1}}.")
    placement = {}
    for selector, gpu in zip(selectors(name, given), given.values(), strict=True):
        if not (index := str(gpu).removeprefix("cuda:")).isdecimal():
            raise FsdpkitError(f"{name}= gives {selector!r} the GPU {gpu!r}. Give its number, counted from 0.")
        placement[selector] = int(index)
    return placement
