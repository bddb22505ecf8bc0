"""Positions, constants and results that 16 bits cannot hold, in the operations that the script calls itself."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fsdpkit.check.dry_run.loops import progress
from fsdpkit.check.dry_run.reports import ValuesWanted
from fsdpkit.check.dry_run.watching import guarded, report
from fsdpkit.check.engine.values import Call
from fsdpkit.check.rules.dtype import CONSTANT_ROUNDED_AWAY, EXACT_UP_TO, lost_constant
from fsdpkit.simulator.cuda.memory.storages import real_values
from fsdpkit.simulator.process import link
from fsdpkit.simulator.process.sites import is_users

_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_MAY_NARROW = {"to", "half", "bfloat16", "type", "type_as", "matmul", "einsum", "mul"}
_MAY_OVERFLOW = {"sum", "pow", "square", "mul", "exp", "matmul", "bmm", "einsum", "var", "norm", "normalize", "cumsum"}
_PASSING_ON = {"__torch_function__", "handle_torch_function", "patched", "wrapped"}
_FEWEST_POSITIONS_LOST = 4  # fewer may be a few counts or lengths, which need not be exact


class _Numbers(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and result.dtype in _HALVES and _is_called_by_the_script(func):
            name = getattr(func, "__name__", "").strip("_")  # a property has none
            name = name[1:] if name in ("radd", "iadd", "rmul", "imul") else name
            with guarded(), torch.no_grad():
                _check_positions(name, args, result)
                # Under our own autocast, these would blame the model for a choice that its user has not made.
                if not (progress.is_driven and torch.is_autocast_enabled("cuda")):
                    _check_constants(name, Call(args, kwargs or {}), result)
                    _check_range(func, name, args, kwargs or {}, result)
        return result


def _is_called_by_the_script(func: Any) -> bool:
    frame = sys._getframe(2)
    while frame.f_back and (frame.f_code.co_name in _PASSING_ON or frame.f_code is getattr(func, "__code__", None)):
        frame = frame.f_back
    return is_users(frame.f_code.co_filename)


def _check_positions(name: str, args: Any, result: Tensor) -> None:
    limit = EXACT_UP_TO[_HALVES[result.dtype]]
    last = None
    if name == "arange" and 0 < len(args) < 3 and all(type(bound) is int for bound in args):
        last = args[-1] - 1
    elif name in _MAY_NARROW:
        operands = args[:1] if name == "type_as" else args
        wider = [each for each in operands if type(each) is Tensor and each.dtype not in (*_HALVES, torch.bool)]
        last = max((_last_position_lost(each, result.dtype) for each in wider), default=None)
    if last and last > limit:
        message = f"These positions count to {last}, but {_HALVES[result.dtype]} is exact only up to {limit}."
        report("positions-in-half", message)


def _last_position_lost(tensor: Tensor, dtype: torch.dtype) -> int:
    """The largest of these whole numbers, if `dtype` makes several of them equal; or else 0."""
    values = real_values(tensor) if _FEWEST_POSITIONS_LOST < tensor.numel() <= 2**16 else None
    if values is None or values.is_complex() or (values.is_floating_point() and values.frac().any()):
        return 0
    distinct = values.unique()
    lost = len(distinct) - len(distinct.to(dtype).float().unique())
    return int(distinct[-1]) if lost >= _FEWEST_POSITIONS_LOST else 0


def _check_constants(name: str, call: Call, result: Tensor) -> None:
    # `normalize` passes on its default, which only matters for a row of zeros. That is left to `_check_range`.
    if name != "normalize" and (lost := lost_constant(name, _HALVES[result.dtype], call)):
        report(CONSTANT_ROUNDED_AWAY.name, CONSTANT_ROUNDED_AWAY.message.format_map(lost))


@cache
def _want_values() -> None:
    link.tell("observation", ValuesWanted())


def _check_range(func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
    if result.dtype != torch.float16 or name not in _MAY_OVERFLOW or any(result is each for each in args):
        return
    if (values := real_values(result)) is None:
        return _want_values()
    # Minus infinity is what a mask is meant to give.
    if not (values.isnan() | values.isposinf()).any():
        return None
    with torch.autocast("cuda", enabled=False):
        exact = real_values(func(*[each.float() if type(each) is Tensor else each for each in args], **kwargs))
    if exact is not None and exact.isfinite().all():
        report("float16-out-of-range", f"In float16, {name} gives infinities or NaNs here. In float32 it does not.")
    return None


def install() -> None:
    _Numbers().__enter__()
