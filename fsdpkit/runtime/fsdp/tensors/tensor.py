"""The tensor that a script sees of a sharded weight or gradient. See Note [Kinds of tensor]."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.common.operation_names import name_of, writes_to_first
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.barrier import all_ranks_come
from fsdpkit.runtime.fsdp.tensors import assignment, on_shards, on_wholes, operations
from fsdpkit.runtime.fsdp.tensors.shard import Layout, Shard, Sharded

_ABSENT: Any = object()
# No process can address this, so a kernel that is handed it fails at once.
_NOWHERE = 1 << 62
_saved_wholes: WeakValueDictionary[tuple[Shard, int], Tensor] = WeakValueDictionary()
_SHORT_WAYS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(operations.ELEMENTWISE, on_shards.elementwise),
    **dict.fromkeys(operations.ELEMENTWISE_ON_LISTS, on_shards.elementwise_on_lists),
    **dict.fromkeys(operations.TOTALS, on_shards.total),
    "_foreach_norm": on_shards.norms,
}


class ShardedTensor(Sharded):
    """It is no subclass of DTensor, so that the script's own nn.Parameter can be turned into one in place."""

    _gradient: Any = _ABSENT  # a weight's. Autograd's own slot is not used, since it would take one rank's gradient
    is_sparse = False  # optimizers ask this of every gradient

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Other libraries ask `isinstance(weight, DTensor)`."""
        return DTensor

    @staticmethod
    def _beside(local: Tensor, layout: Layout) -> "ShardedTensor":
        return ShardedTensor.over(Shard(local, layout))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return _call_untraced(function, types, args, kwargs or {})
        return _call(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        """For what calls operators without going through Python: autograd, `torch.func`, `torch.tensor`."""
        name, first = name_of(operator), args[0]
        if name is None:
            return NotImplemented
        keeps_shape = name in ("view", "expand") and tuple(args[1]) == first._shard.layout.shape
        if name in ("detach", "alias") or keeps_shape:
            return ShardedTensor.over(first._shard)
        with torch.no_grad():
            return _compute(operator, name, args, kwargs or {}, with_views=False)

    # What a plain tensor keeps beside its values.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        assignment.assign_data(self, values)

    def detach(self) -> Tensor:  # type: ignore[override]
        if STEP.is_compiled:
            self._shard.begin_write()
            return self._shard.as_dtensor()
        return ShardedTensor.over(self._shard)

    def set_(self, source: Any = None, *more: Any) -> "ShardedTensor":  # type: ignore[override]
        if more or not isinstance(source, Tensor):
            raise FsdpkitError("A sharded tensor has no storage to set. Assign a tensor to its .data instead.")
        assignment.assign_data(self, source)
        return self

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if self._gradient is _ABSENT:
            with torch_private.subclasses_off():
                return torch_private.STOCK_GRAD.__get__(self)
        # A tool that has turned subclasses off only looks on, and must not start a collective.
        if (
            (weight := self._weight) is not None
            and weight.reduction.is_unfinished
            and torch_private.subclasses_are_on()
        ):
            weight.reduction.settle()
        if STEP.is_compiled and self._gradient is not None:
            return assignment.shard_of(self._gradient).as_dtensor()
        return self._gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if self._gradient is _ABSENT:
            with torch_private.subclasses_off():
                torch_private.STOCK_GRAD.__set__(self, gradient)
            return
        if (weight := self._weight) is not None and weight.reduction.is_unfinished:
            weight.reduction.settle()
        self._gradient = None if gradient is None else assignment.as_gradient(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    def _version(self) -> int:  # type: ignore[override]
        return self._shard.version

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        weight = self._weight
        return weight.add_hook(hook) if weight else super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        weight = self._weight
        return weight.add_hook_after(hook) if weight else super().register_post_accumulate_grad_hook(hook)

    def data_ptr(self) -> int:
        """Equal for tensors that share their values, which is how libraries find ties."""
        if (optimizer := STEP.optimizer) is not None:
            raise FsdpkitError(
                f"{type(optimizer).__name__} hands the memory of weights to kernels of its own, but each rank has "
                "only some rows. Use torch.optim.AdamW(fused=True) or torchao's AdamW8bit, or parallelism='replicate'."
            )
        return self._whole_to_save().data_ptr() if _is_called_by_safetensors() else _NOWHERE + id(self._shard)

    def untyped_storage(self) -> torch.UntypedStorage:
        return (self._whole_to_save() if _is_called_by_safetensors() else self._shard.local).untyped_storage()

    def _whole_to_save(self) -> Tensor:
        """It lives as long as this tensor, since the caller has only its address. Tied tensors share one."""
        shard = self._shard
        if (whole := _saved_wholes.get((shard, shard.version))) is None:
            whole = _saved_wholes[shard, shard.version] = _gather_to_save(shard)
        vars(self)["_saved_whole"] = whole
        return whole

    def is_pinned(self, device: Any = None) -> bool:
        return self._shard.local.is_pinned()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Not a collective, since debuggers and error messages call it on one rank."""
        layout, local = self._shard.layout, self._shard.local
        return repr(local) if layout.parts == 1 else f"ShardedTensor(shape={tuple(layout.shape)}, local={local!r})"

    def __format__(self, specification: str) -> str:
        return format(self._shard.current(), specification) if not self.ndim else object.__format__(self, specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        shard = self._shard
        duplicate = ShardedTensor.over(memo.setdefault(id(shard), Shard(shard.current().clone(), shard.layout)))
        if isinstance(self, nn.Parameter):
            torch_private.mark_as_parameter(duplicate)
        return duplicate.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` writes the whole tensor, if every rank is there to gather it."""
        whole = _gather_to_save(self._shard)
        is_weight = isinstance(self, nn.Parameter)
        return (nn.Parameter(whole, self.requires_grad) if is_weight else whole).__reduce_ex__(protocol)

    # What other libraries expect of a DTensor.

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._shard.layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._shard.layout.placements

    @property
    def _local_tensor(self) -> Tensor:
        return self._shard.current()

    @property
    def _spec(self) -> Any:
        return self._shard.layout.spec(self._shard.local.dtype)

    def to_local(self, **_: Any) -> Tensor:
        return _ToLocal.apply(self) if torch.is_grad_enabled() and self.requires_grad else self._shard.current()

    def full_tensor(self, **_: Any) -> Tensor:
        """A collective. Gradients that flow back through it are averaged over the ranks."""
        return on_wholes.whole_copy(self)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return _as_dtensor(self).redistribute(*args, **kwargs)

    def __create_write_items__(self, name: str, _object: Any) -> Any:
        return (stock := self._shard.as_dtensor()).__create_write_items__(name, stock)

    def __create_chunk_list__(self) -> Any:
        return self._shard.as_dtensor().__create_chunk_list__()

    def __get_tensor_shard__(self, _index: Any) -> Tensor:
        return self._shard.current()


def turn_into_weight(parameter: nn.Parameter, shard: Shard) -> Tensor:
    """In place, so that every list, optimizer and closure that has `parameter` has the sharded weight.

    Returns a tensor with what `parameter` held until now, which older graphs still lead to.
    """
    former, kind = ShardedTensor.over(shard).requires_grad_(parameter.requires_grad), type(parameter)
    torch_private.exchange_contents(parameter, former)
    if not isinstance(parameter, Sharded):
        torch_private.set_class(former, Tensor)
    torch_private.clear_gradient_hooks(former)
    torch_private.set_class(parameter, ShardedTensor if kind in (nn.Parameter, on_wholes.WholeView) else _also(kind))
    torch_private.mark_as_parameter(parameter)
    vars(former)["_shard"] = vars(parameter).get("_shard")
    vars(parameter).update(_shard=shard, _gradient=None)
    return former


def _gather_to_save(shard: Shard) -> Tensor:
    layout = shard.layout
    if layout.parts > 1 and not all_ranks_come("pickle", str(tuple(layout.shape))):
        raise FsdpkitError(
            "This tensor holds only this rank's share, and the other ranks are not saving it. On every rank, call "
            "fsdpkit.save(path, model, optimizer), fsdpkit.export(model, path) or fsdpkit.full_state_dict(model)."
        )
    return layout.gather(shard.current()).to("cpu", copy=True)


def _is_called_by_safetensors() -> bool:
    """It reads all of a tensor from its address. Others only compare addresses, often on one rank alone."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("safetensors")


def marks_of(weight: Tensor) -> dict[str, Any]:
    """The attributes that the model keeps on a weight, such as `_no_weight_decay`."""
    return {
        name: value
        for name, value in vars(weight).items()
        if name not in ("_shard", "_owner", "_gradient", "_saved_whole")
    }


@cache
def _also(kind: type) -> type:
    """A model may mark some of its weights with a subclass of nn.Parameter."""
    return kind if issubclass(kind, ShardedTensor) else type(kind.__name__, (ShardedTensor, kind), {})


def _call(function: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = name_of(function)
    if name is None:
        with torch_private.subclasses_off():
            answer = function(*args, **kwargs)
        return _device_in_use(args[0], answer) if type(answer) is torch.device else answer
    if name in ("grad", "backward"):
        return on_wholes.differentiate(function, args, kwargs)
    if name == "detach":
        return args[0].detach()
    if name in ("view_as", "expand_as") and args[0] is args[1]:  # how libraries find a weight's autograd node
        with torch_private.subclasses_off():
            return function(*args)
    return _compute(function, name, args, kwargs, with_views=True)


_call_untraced = torch.compiler.disable(_call)


def _compute(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], with_views: bool) -> Any:
    if (short_way := _SHORT_WAYS.get(name)) is not None:
        with torch_private.subclasses_off():
            if (result := short_way(function, name, args, kwargs)) is not NotImplemented:
                return result
    if name.startswith(("_foreach_", "_fused_")) and any(isinstance(v, list | tuple) and len(v) > 1 for v in args):
        return _one_at_a_time(function, name, args, kwargs)
    if any(type(tensor) is DTensor for tensor in find_tensors((args, kwargs), objects_deep=0)):
        return _with_stock_dtensors(function, name, args, kwargs)
    return on_wholes.run(function, name, args, kwargs, with_views)


def _one_at_a_time(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """So that a list is never gathered all at once."""
    count = max(len(value) for value in args if isinstance(value, list | tuple))

    def part(value: Any, index: int) -> Any:
        is_one_for_each = isinstance(value, list | tuple) or (type(value) is Tensor and value.shape == (count,))
        return value[index : index + 1] if is_one_for_each else value

    results = [function(*(part(value, index) for value in args), **kwargs) for index in range(count)]
    if name.endswith("_"):
        return None if results[0] is None else args[0]
    return [result for (result,) in results]


def _with_stock_dtensors(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A script that makes DTensors of its own gets DTensor's rules for them."""
    target = args[0] if writes_to_first(name) else None
    written = [tensor._shard for tensor in find_tensors(target, objects_deep=0) if isinstance(tensor, Sharded)]
    stock_args, stock_kwargs = map_tensors(lambda t: _as_dtensor(t) if isinstance(t, Sharded) else t, (args, kwargs))
    for shard in written:
        shard.begin_write()
    result = function(*stock_args, **stock_kwargs)
    for shard in written:
        shard.end_write()
    return target if result is stock_args[0] and target is not None else result


def _as_dtensor(tensor: Sharded) -> DTensor:
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        return tensor._shard.as_dtensor()
    mesh = tensor._shard.layout.mesh
    return DTensor.from_local(on_wholes.whole_copy(tensor), mesh, [Replicate()] * mesh.ndim)


def _device_in_use(tensor: Any, stored: torch.device) -> torch.device:
    """In a pass, an offloaded weight is where the model computes."""
    weight = tensor._weight if stored.type == "cpu" and isinstance(tensor, ShardedTensor) else None
    return weight.schedule.device if weight and weight.in_pass and STEP.optimizer is None else stored


class _ToLocal(torch.autograd.Function):
    """As for a stock DTensor, the gradient of the local shard is that shard of the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.layout = tensor._shard.layout
        return tensor._shard.current().data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ShardedTensor._beside(gradient, ctx.layout)
