"""The general way through a sharded tensor: gather it, run the plain operation, and write back what that changed.

Note [Views]

A result that shares memory with what was gathered becomes a WholeView. It remembers the shard, and the operations
that led to it from the whole tensor. Before each use it asks for the whole tensor again, which costs nothing while
the shard has not changed, and repeats those operations if it gets another one. So `row = weight.data[0]` follows
the weight through training and can be written to at any time, as on one device.

In a pass, the whole of a weight is the copy that FSDP has gathered. The same mechanism keeps a view of it valid
after FSDP has freed that copy, and exchanges a 16-bit copy for fp32 values where the digits matter.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.runtime.common.operation_names import name_of
from fsdpkit.runtime.fsdp.tensors import operations
from fsdpkit.runtime.fsdp.tensors.operands import Call, Derivation, Link, Linked, Operand, base_of, lender_of
from fsdpkit.runtime.fsdp.tensors.shard import Sharded


class WholeView(Linked):
    """See Note [Views]."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Sharded) for kind in types):
            return NotImplemented  # that class knows more ways
        return call_with_views(function, args, kwargs or {})

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return torch_private.STOCK_DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        """The view lets go of the sharded tensor, as a plain one lets go of its storage."""
        with torch.no_grad():
            plain = whole_copy(values) if isinstance(values, Sharded | WholeView) else values
        with torch_private.subclasses_off():
            torch_private.STOCK_DATA.__set__(self, plain)
        self._link = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach().clone(), memo)


@torch.compiler.disable
def call_with_views(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = name_of(function)
    if name in ("grad", "backward") and not torch_private.operator_name(function):
        return differentiate(function, args, kwargs)
    if name is not None:
        return run(function, name, args, kwargs)
    with torch_private.subclasses_off():
        was_constant = isinstance(args[0], WholeView) and not args[0].requires_grad
        result = function(*args, **kwargs)
        if not (was_constant and args[0].requires_grad):
            return result
    _make_independent(args[0])
    return result


def run(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], with_views: bool = True) -> Any:
    """Any operation on sharded tensors and their views. A collective, unless their values are at hand."""
    args = _without_needless_gathers(name, args)
    call = Call(function, name, args, kwargs)
    plain_args, plain_kwargs = map_tensors(call.resolve, (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    call.write_back(result)
    for owner in call.lenders:
        owner.keep_for_backward(result)
    if isinstance(result, numpy.ndarray):
        _keep_writes_through_numpy(call.operands[0])
    if not with_views or not call.operands:
        return result
    if name in operations.LOOKUPS:
        result = _in_plain_dtype(result, name, call.operands[0])
    if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
        members = [_hand_over(call, member, index, plain_args, plain_kwargs) for index, member in enumerate(result)]
        return result if all(new is old for new, old in zip(members, result, strict=True)) else type(result)(members)
    return _hand_over(call, result, None, plain_args, plain_kwargs) if isinstance(result, Tensor) else result


def whole_copy(tensor: Tensor) -> Tensor:
    """All its values, as a plain tensor through which gradients flow back."""
    shares_memory = not isinstance(tensor, Sharded) or tensor._shard.layout.parts == 1 or tensor._shard.owners
    return run(Tensor.clone if shares_memory else _unchanged, "full_tensor", [tensor], {}, with_views=False)


def copy_as_gathered(view: WholeView) -> Tensor:
    """A copy in the dtype that it says it has, for which no rank needs another."""
    return run(Tensor.clone, "contiguous", [view], {}, with_views=False)


def exact_view(parameter: Sharded, kind: type[WholeView]) -> WholeView:
    """A weight with all its digits, for a pass that has turned autocast off."""
    link = Link(parameter, made_in=torch_private.backward_id(), is_exact=True)
    link.whole = Call(None, "read", (), {}).whole_of(link, lender_of(link), is_target=False)
    view = base_of(link, link.whole).as_subclass(kind)
    vars(view)["_link"] = link
    return view


def differentiate(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`autograd.grad` and `backward`. They must not come back here, and hooks need tensor subclasses on."""
    args, kwargs = list(args), dict(kwargs)
    if is_grad := function.__name__ == "grad":
        kwargs["inputs"] = args.pop(1)
    given, wants_zeros = kwargs.get("inputs"), kwargs.pop("materialize_grads", False)
    if given is not None:
        kwargs["inputs"] = [_edge(value, is_grad) for value in ([given] if isinstance(given, Tensor) else given)]
    args, kwargs = map_tensors(lambda t: whole_copy(t) if isinstance(t, Sharded | WholeView) else t, (args, kwargs))
    gradients = function(*args, **kwargs)
    if is_grad and wants_zeros:
        pairs = zip(gradients, given or (), strict=True)
        return tuple(like.new_zeros(like.shape) if found is None else found for found, like in pairs)
    return gradients


def link_to(tensor: Tensor, link: Link) -> None:
    """Make a plain tensor that the script holds a view of a sharded one."""
    torch_private.set_class(tensor, WholeView)
    vars(tensor)["_link"] = link


def _hand_over(call: Call, result: Tensor, index: int | None, args: Any, kwargs: Any) -> Tensor:
    """A result as the script gets it."""
    for operand in call.operands:
        if result is operand.plain:
            if isinstance(operand.given, Sharded) and result.requires_grad and not operand.given.requires_grad:
                _take_on_history(operand)
            return operand.given
    if type(result) not in (Tensor, torch.nn.Parameter) or result.layout is not torch.strided:
        return result
    if torch_private.in_functorch():
        return result
    storage = result.untyped_storage()
    if not (viewed := [each for each in call.operands if each.plain.untyped_storage() is storage]):
        return result
    operand = viewed[0]
    link, has_gradient = operand.link, result.grad_fn is not None
    step = _step(call.function, args, kwargs, operand.plain, index)
    earlier = link.derive
    view = result.as_subclass(WholeView)
    view._link = Link(
        source=link.source if has_gradient else link.shard,
        derive=step if earlier is None else lambda base: step(earlier(base)),
        made_in=torch_private.backward_id() if operand.owner else None,
        is_exact=link.is_exact or isinstance(operand.given, Sharded),
        whole=operand.whole,
        base=operand.base if has_gradient else base_of(Link(link.shard), operand.whole),
        derived=result,
    )
    return view


def _step(function: Any, args: Any, kwargs: Any, viewed: Tensor, index: int | None) -> Derivation:
    """The operation that made a view, to be repeated on another tensor. It must not keep `viewed` alive."""
    marker = torch.empty(0, device="meta")
    args, kwargs = map_tensors(lambda tensor: marker if tensor is viewed else tensor, (args, kwargs))

    def step(tensor: Tensor) -> Tensor:
        now_args, now_kwargs = map_tensors(lambda each: tensor if each is marker else each, (args, kwargs))
        result = function(*now_args, **now_kwargs)
        return result if index is None else result[index]

    return step


def _without_needless_gathers(name: str, args: Sequence[Any]) -> Sequence[Any]:
    place = 0 if name in operations.MODELLED_ON_FIRST else 1 if name in operations.MODELLED_ON_SECOND else len(args)
    if place >= len(args) or not isinstance(like := args[place], Sharded | WholeView):
        return args
    link = vars(like).get("_link")
    dtype = like.dtype
    if place == 0 and link is not None and link.made_in is not None and not torch_private.in_custom_function():
        dtype = link.shard.local.dtype if like.is_floating_point() else dtype  # whatever it was gathered in
    return [*args[:place], torch.empty((), dtype=dtype, device=like.device).expand(like.shape), *args[place + 1 :]]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _in_plain_dtype(result: Tensor, name: str, table: Operand) -> Tensor:
    """Rows that were picked from a weight have the dtype that the plain model's would, whatever it was gathered in."""
    if table.owner is None or torch_private.in_custom_function() or torch_private.in_functorch():
        return result
    is_view = result.untyped_storage() is table.plain.untyped_storage()
    is_converted = name == "embedding" or not table.whole.is_exact
    return result.to(table.owner.lookup_dtype) if is_converted and not is_view else result


def _edge(value: Any, is_returned: bool) -> Any:
    """Where autograd is to deliver the gradient of one of its `inputs`."""
    if isinstance(value, WholeView) and (link := value._link) is not None:
        value = link.source if link.derive is None else link.derived
    if is_returned and isinstance(value, Sharded):
        value._shard.layout.ranks.have_own_gradients = True
    with torch_private.subclasses_off():
        return torch.autograd.graph.get_gradient_edge(value) if isinstance(value, Sharded | WholeView) else value


def _make_independent(view: WholeView) -> None:
    """A view that is asked for a gradient of its own becomes a leaf, which cannot be derived again."""
    if view._link is not None:
        torch_private.exchange_contents(view, whole_copy(view).detach().requires_grad_())
        vars(view).update(_link=None, _cut_from=view._link.shard)


def _take_on_history(operand: Operand) -> None:
    """After `total += weight` with gradients on, `total` must pass gradients on, which only a whole tensor can."""
    tensor, whole = operand.given, operand.whole
    torch_private.exchange_contents(tensor, operand.plain.view_as(operand.plain))
    link_to(tensor, Link(vars(tensor).pop("_shard"), whole=whole))


def _keep_writes_through_numpy(operand: Operand) -> None:
    """An array is a snapshot, as one from a GPU is. What is written to it before the shard's next use is kept."""
    whole, shard = operand.whole, operand.whole.shard
    if shard.layout.parts == 1 or whole.is_lent or not whole.values.is_cpu:
        return
    rows, earlier = shard.layout.my_rows(whole.values), shard.before_use

    def take_writes() -> None:
        shard.before_use = earlier
        shard.current().data.copy_(rows)

    shard.before_use = take_writes
