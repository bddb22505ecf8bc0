"""The operations that run on the local shards: those of optimizers, clipping and loss scaling.

Each function returns NotImplemented for a call whose operands do not line up, which then takes the general way.
See Note [Kinds of tensor]. They are called with tensor subclasses off.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpkit.runtime.common.operation_names import writes_to_first
from fsdpkit.runtime.fsdp.tensors import operations
from fsdpkit.runtime.fsdp.tensors.shard import Layout, Sharded, meet_before_collective

Function = Callable[..., Any]

_PLAIN = (Tensor, torch.nn.Parameter)
# A total in 16 bits would be rounded twice, once on each rank and once over them.
_EXACT_TOTALS = (torch.float32, torch.float64, torch.bool)
_OVER_RANKS = {"mean": "sum", "max": "amax", "min": "amin"}


def elementwise(function: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A plain operand must be a scalar. A larger one may hold one rank's data, which must not be cut into rows."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    ours = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
    if not ours or any(type(t) not in _PLAIN or t.ndim for t in tensors if not isinstance(t, Sharded)):
        return NotImplemented
    if kwargs.get("requires_grad") or (name not in operations.FILLED_LIKE and _records_gradient(tensors)):
        return NotImplemented
    layout = max((tensor._shard.layout for tensor in ours), key=lambda each: each.key is not None)
    if any(tensor._shard.layout.key not in (None, layout.key) for tensor in ours):
        return NotImplemented
    target = kwargs.get("out", args[0] if writes_to_first(name) else None)
    if target is not None and not (isinstance(target, Sharded) and target._shard.layout.key == layout.key):
        return NotImplemented
    if target is not None and layout.key is None and len(ours) < len(tensors):
        return NotImplemented  # a scalar weight is given a plain scalar, on which the ranks have yet to agree
    if name == "where" and len(args) + len(kwargs) == 1:
        return NotImplemented

    device = ours[0]._shard.local.device
    local_args = [_local_operand(value, device) for value in args]
    local_kwargs = {key: _local_operand(value, device) for key, value in kwargs.items()}
    if target is not None:
        target._shard.begin_write()
        function(*local_args, **local_kwargs)
        target._shard.end_write()
        return target
    result = function(*local_args, **local_kwargs)
    if args and result is local_args[0]:  # such as `to()` with nothing to do
        return args[0]
    return ours[0]._beside(result, layout) if isinstance(result, Tensor) else result


def elementwise_on_lists(function: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A foreach or fused operator. At each place in its lists, the tensors are all sharded alike, or all plain."""
    first = next((value for value in args if _is_tensor_list(value)), ())
    layouts = [tensor._shard.layout if isinstance(tensor, Sharded) else None for tensor in first]
    keys = [layout and layout.key for layout in layouts]
    local_args = []
    for value in args:
        if _is_tensor_list(value):
            if (value := _local_list(value, keys)) is None:
                return NotImplemented
        elif isinstance(value, Tensor) and first:
            if value.ndim and type(value) not in _PLAIN:
                return NotImplemented
            value = _local_operand(value, first[0].device)
        local_args.append(value)

    written = []
    if name.endswith("_"):
        changed = [v for v in args if _is_tensor_list(v)] if name in operations.CHANGES_ALL_LISTS else [first]
        written = [tensor._shard for tensors in changed for tensor in tensors if isinstance(tensor, Sharded)]
    for shard in written:
        shard.begin_write()
    results = function(*local_args, **kwargs)
    for shard in written:
        shard.end_write()
    if name == operations.UNSCALE:
        _agree_on_overflow(args[1], next(filter(None, layouts)))
    if name.endswith("_"):
        return None if results is None else args[0]
    return [
        result if layout is None else like._beside(result, layout)
        for result, layout, like in zip(results, layouts, first, strict=True)
    ]


def total(function: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A sum, an extreme or a norm of all elements, as a plain scalar."""
    tensor, options = args[0] if args else None, dict(kwargs)
    if not isinstance(tensor, Sharded) or _records_gradient([tensor]) or tensor.dtype not in _EXACT_TOTALS:
        return NotImplemented
    order, rest = None, args[1:]
    if name in operations.NORMS:
        order, rest = rest[0] if rest else options.pop("p", options.pop("ord", None)), rest[1:]
        if name == "linalg_norm" and order is not None:  # which may be a matrix's norm
            return NotImplemented
        order = 2 if order in (None, "fro") else order
        if not isinstance(order, int | float) or order <= 0:
            return NotImplemented
    layout = tensor._shard.layout
    if rest or layout.parts == 1 or any(value is not None and value is not False for value in options.values()):
        return NotImplemented

    local = _never_empty(tensor._shard.current())
    over_ranks = getattr(torch, _OVER_RANKS.get(name, name)) if order is None else torch.linalg.vector_norm
    orders = () if order is None else (order,)
    meet_before_collective(f"{name} of {tuple(layout.shape)}")
    result = over_ranks(layout.gather_each(over_ranks(local, *orders))[: layout.parts_with_rows], *orders)
    return (result / math.prod(layout.shape) if name == "mean" else result).to(local.device)


def norms(function: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`_foreach_norm`, which clipping calls, with one collective for the whole list."""
    tensors, order = args[0], args[1] if len(args) > 1 else kwargs.get("ord", 2)
    if order <= 0 or _records_gradient(tensors) or not all(map(_is_known, tensors)):
        return NotImplemented
    cut = {i: t._shard.layout for i, t in enumerate(tensors) if isinstance(t, Sharded) and t._shard.layout.parts > 1}
    if len({(id(layout.mesh), tensors[index].dtype, tensors[index].device) for index, layout in cut.items()}) > 1:
        return NotImplemented
    locals_ = [_never_empty(t._shard.current()) if isinstance(t, Sharded) else t for t in tensors]
    results = list(function(locals_, *args[1:], **kwargs))
    if cut:
        meet_before_collective(f"the norms of {len(cut)} tensors")
        partial = torch.stack([results[index] for index in cut])
        whole = torch.linalg.vector_norm(next(iter(cut.values())).gather_each(partial), order, dim=0)
        for index, norm in zip(cut, whole.to(partial.device).unbind(), strict=True):
            results[index] = norm
    return results


def _is_known(tensor: Tensor) -> bool:
    return isinstance(tensor, Sharded) or type(tensor) in _PLAIN


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def _records_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _local_operand(value: Any, device: torch.device) -> Any:
    if isinstance(value, Sharded):
        return value._shard.current()
    is_beside_offloaded = isinstance(value, Tensor) and device.type == "cpu" and value.is_cuda
    return value.cpu() if is_beside_offloaded else value


def _local_list(tensors: Sequence[Tensor], keys: list[Any]) -> list[Tensor] | None:
    if len(tensors) != len(keys) or _records_gradient(tensors):
        return None
    found = []
    for tensor, key in zip(tensors, keys, strict=True):
        if isinstance(tensor, Sharded):
            shard = tensor._shard
            if shard.layout.key != key and shard.layout.key is not None:
                return None
            found.append(shard.local if shard.before_use is None else shard.current())
        elif type(tensor) in _PLAIN and (key is None or not tensor.ndim):
            found.append(tensor)
        else:
            return None
    return found


def _never_empty(local: Tensor) -> Tensor:
    """Torch refuses the largest of no elements. A zero changes no norm."""
    return local if local.numel() else local.new_zeros(1)


def _agree_on_overflow(found: Tensor, layout: Layout) -> None:
    """Or one rank would skip a step that the others take."""
    flag = found.to(layout.mesh.device_type)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    found.copy_(flag)
