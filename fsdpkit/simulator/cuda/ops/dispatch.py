"""The mode that sees every operator, below autograd, and chooses who handles it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdpkit.simulator.cuda.devices import CPU, HOST
from fsdpkit.simulator.cuda.distributed import collectives
from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.ops import operators
from fsdpkit.simulator.process.failures import Unmodelled
from fsdpkit.simulator.process.sites import user_site

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_Key = torch._C.DispatchKey
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
# These only look at, or rearrange, what describes a tensor, though their schemas do not say so.
_NO_VALUES = frozenset(
    [
        "_unsafe_view",
        "unsafe_split",
        "unsafe_split_with_sizes",
        "is_same_size",
        "is_set_to",
        "set_",
        "_has_same_storage_numel",
        "_has_compatible_shallow_copy_type",
    ]
)
# Their kernels are written in terms of other operators, which must be seen in turn.
_OPENED_UP = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor", "fsdp")
_handlers: dict[Any, Handler] = {}


class Dispatch(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and skipping would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if torch._C._get_dispatch_mode(_FAKE) is not None:  # DTensor is working out a shape
                on_cuda = kwargs and getattr(kwargs.get("device"), "type", None) == "cuda"
                return func(*args, **(kwargs | {"device": CPU} if on_cuda else kwargs or {}))
            if types and any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
                # A wrapper such as DTensor goes first, and we see what it does to its inner tensors.
                for kind in types:
                    _prepare_for(kind)
                return NotImplemented
            handler = _handlers.get(func) or _handlers.setdefault(func, self._choose(func))
            return handler(args, kwargs or {})

    def _choose(self, operator: Any) -> Handler:
        if isinstance(operator, torch._ops.HigherOrderOperator):
            kernels = operator.py_kernels
            if not (eager := kernels.get(_Key.CUDA) or kernels.get(_Key.CompositeExplicitAutograd)):
                raise Unmodelled(f"{operator.name()} needs torch's compiler, which the simulator does not run.")
            return self._seen(eager)
        name, has_kernel = operator._opname, operator.has_kernel_for_dispatch_key
        if operator.namespace == "c10d":
            return partial(collectives.run, operator)
        if operator.namespace in ("profiler", "prim"):
            return _natively(operator)
        if not has_kernel(_Key.CPU) and has_kernel(_Key.CompositeImplicitAutograd):
            return self._seen(partial(operator._op_dk, _Key.CompositeImplicitAutograd))
        if operator.namespace in _OPENED_UP:
            return self._seen(partial(operator.redispatch, torch._C.DispatchKeySet(_Key.CPU)))
        if name == "lift_fresh":
            return _note_birth
        if name == "record_stream":
            return lambda args, kwargs: None
        reshapes = torch.Tag.inplace_view in operator.tags and "resize" not in name
        if operator.is_view or reshapes or name in _NO_VALUES:
            return _natively(operator)
        return partial(operators.run, operators.describe(operator))

    def _seen(self, function: Callable[..., Any]) -> Handler:
        def run_under_this_mode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return function(*args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        return run_under_this_mode


def _natively(operator: Any) -> Handler:
    function = operator._op
    return lambda args, kwargs: function(*args, **kwargs)


def _note_birth(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """torch.tensor and torch.from_numpy show what they have made."""
    tensor = args[0]
    if tensor.layout == torch.strided and not tensor.is_meta and storages.record_of(tensor).gpu == HOST:
        record = storages.own_record(tensor)
        record.placed = record.typed = user_site()
    return tensor


@cache
def _prepare_for(wrapper: type) -> None:
    """A script's own FSDP2 would spend most of a short simulation planning its optimizer's first step."""
    if wrapper.__name__ == "DTensor":
        from fsdpkit.simulator.cuda.distributed.list_operators import speed_up_list_operators

        speed_up_list_operators()
