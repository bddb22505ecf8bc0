"""Run optimizers' and clipping's operators on lists of a script's own DTensors straight on the local shards.

DTensor plans each new list as a whole, in time that grows with its square: 3 seconds for an AdamW step of 300
weights, and again whenever other weights have gradients.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_ELEMENTWISE = (
    "abs add addcdiv addcmul clamp_max clamp_min copy div lerp maximum minimum mul neg pow reciprocal rsqrt sign sqrt "
    "sub zero"
)
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_")

Stock = Callable[[], Any]
_norms_like: dict[Any, DTensor] = {}


@cache
def speed_up_list_operators() -> None:
    foreach = [f"_foreach_{name}{suffix}" for name in _ELEMENTWISE.split() for suffix in ("", "_")]
    for packet in filter(None, (getattr(torch.ops.aten, name, None) for name in (*foreach, *_FUSED))):
        for overload in packet.overloads():
            if not overload.endswith("out") and overload != "ScalarAndTensor":
                _handle(getattr(packet, overload), _elementwise)
    _handle(torch.ops.aten._foreach_norm.Scalar, _norms)


def _elementwise(operator: Any, args: Any, kwargs: dict[str, Any], stock: Stock) -> Any:
    first = args[0]
    if not _are_settled(first):
        return stock()
    layouts = list(map(_layout_of, first))
    try:
        shares = [_shares(value, layouts) for value in args]
        options = {name: _shares(value, layouts) for name, value in kwargs.items()}
    except _NeedsPlanning:
        return stock()
    results = operator(*shares, **options)
    if results is None:
        return None
    if any(result.dtype != like.dtype for result, like in zip(results, shares[0], strict=True)):
        return stock()
    return list(map(_laid_out_as, results, first))


def _norms(operator: Any, args: Any, kwargs: dict[str, Any], stock: Stock) -> Any:
    tensors, *options = args
    if not _are_settled(tensors):
        return stock()
    norms, partial_norms = [], operator(list(map(_share_of, tensors)), *options, **kwargs)
    for tensor, norm in zip(tensors, partial_norms, strict=True):
        mesh = tensor.device_mesh  # which equals that of an earlier process group
        kind = (id(mesh), mesh, tensor.placements, norm.dtype, *options[:1])
        if kind not in _norms_like:  # DTensor knows how such a norm is completed over the ranks
            like: Any = torch.linalg.vector_norm(tensor.detach(), *options[:1], dtype=norm.dtype)
            _norms_like[kind] = _laid_out_as(torch.empty_like(norm, device="meta"), like)
        norms.append(_laid_out_as(norm, _norms_like[kind]))
    return norms


class _NeedsPlanning(Exception):
    """The shares do not line up."""


def _are_settled(tensors: list[Any]) -> bool:
    """Whether all are DTensors with no reduction still to be done."""
    if not all(type(tensor) is DTensor for tensor in tensors):
        return False
    return not any(placement.is_partial() for kind in {tensor.placements for tensor in tensors} for placement in kind)


def _shares(value: Any, layouts: list[Any]) -> Any:
    if isinstance(value, Tensor):  # one factor for all
        if value.ndim or (isinstance(value, DTensor) and not _are_settled([value])):
            raise _NeedsPlanning
        return _share_of(value) if isinstance(value, DTensor) else value
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Tensor):
        return value
    if all(type(tensor) is Tensor and not tensor.ndim for tensor in value):  # counts of steps
        return value
    if not all(type(tensor) is DTensor for tensor in value) or list(map(_layout_of, value)) != layouts:
        raise _NeedsPlanning
    return list(map(_share_of, value))


def _handle(operator: Any, handler: Callable[[Any, Any, dict[str, Any], Stock], Any]) -> None:
    """Give `handler` each call of `operator` on DTensors, with a way to leave it to DTensor after all."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def stock() -> Any:
            handlers.pop(op, None)
            try:
                return op(*args, **kwargs)
            finally:
                handlers[op] = handle

        return handler(op, args, kwargs, stock)

    handlers.setdefault(operator, handle)


def _share_of(tensor: DTensor) -> Tensor:
    return tensor._local_tensor


def _layout_of(tensor: DTensor) -> tuple[Any, ...]:
    return tensor._spec.mesh, tensor._spec.placements, tensor._spec.shape


def _laid_out_as(share: Tensor, like: DTensor) -> DTensor:
    return DTensor(share, like._spec, requires_grad=False)  # type: ignore[call-arg]
