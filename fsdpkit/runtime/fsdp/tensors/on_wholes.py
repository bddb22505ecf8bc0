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
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import find_tensors, map_tensors, wide
from fsdpkit.runtime.common.operation_names import name_of, writes_to_first
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.agreement import from_first_rank, mean_over_ranks
from fsdpkit.runtime.fsdp.tensors import operations
from fsdpkit.runtime.fsdp.tensors.shard import Owner, Shard, Sharded, Whole, meet_before_collective

Derivation = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Link:
    """How a view comes from a sharded tensor."""

    source: Sharded | Shard  # the tensor, if gradients flow back to it, and else only its values
    derive: Derivation | None = None  # None for the whole tensor
    made_in: int | None = None  # None outside a pass; in one, the running backward's id or NOT_IN_BACKWARD
    is_exact: bool = False  # whether it was handed out as fp32, and so must stay that
    # The last result, and what it was derived from.
    whole: Whole | None = None
    base: Tensor | None = None
    derived: Tensor | None = None

    @property
    def shard(self) -> Shard:
        return self.source if isinstance(self.source, Shard) else self.source._shard


class WholeView(Tensor):
    """See Note [Views]."""

    _link: Link | None = None  # None once it has been made a tensor in its own right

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
    call = _Call(function, name, args, kwargs)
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
        members = [call.hand_over(member, index, plain_args, plain_kwargs) for index, member in enumerate(result)]
        return result if all(new is old for new, old in zip(members, result, strict=True)) else type(result)(members)
    return call.hand_over(result, None, plain_args, plain_kwargs) if isinstance(result, Tensor) else result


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
    link.whole = _Call(None, "read", (), {}).whole_of(link, _lender(link), is_target=False)
    view = _base(link, link.whole).as_subclass(kind)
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


def agree(shard: Shard, values: Tensor) -> Tensor:
    """What every rank writes to `shard`, given what this one would. Ranks draw different random numbers, for one."""
    layout, device = shard.layout, shard.layout.mesh.device_type
    if layout.mesh.size() == 1 or any(owner.in_pass for owner in shard.live_owners()):
        return values  # the ranks may take different ways through a model, and so cannot meet
    takes_mean = layout.ranks.have_own_gradients and (values.is_floating_point() or values.is_complex())
    if STEP.optimizer is not None and not layout.has_copies and not takes_mean:
        return values
    meet_before_collective(f"a write to {tuple(layout.shape)}")
    return mean_over_ranks(values, device) if takes_mean else from_first_rank(values, device, copy=False)


@dataclass(frozen=True)
class _Operand:
    given: Tensor
    link: Link
    whole: Whole
    base: Tensor  # the whole tensor, with or without a way back for gradients
    plain: Tensor
    writes: int
    owner: Owner | None  # in a pass


@dataclass(eq=False)
class _Call:
    function: Any
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[_Operand] = field(default_factory=list)
    lenders: list[Owner] = field(default_factory=list)
    _wholes: dict[Shard, Whole] = field(default_factory=dict)

    def resolve(self, tensor: Tensor) -> Tensor:
        """The plain tensor to compute with in its place."""
        if isinstance(tensor, Sharded):
            link = Link(tensor)
        elif not isinstance(tensor, WholeView):
            return tensor
        elif tensor._link is None:
            with torch_private.subclasses_off():
                return tensor.as_subclass(Tensor)
        else:
            link = tensor._link
        shard, owner = link.shard, _lender(link)
        is_target = self._is_target(tensor)
        if (whole := self._wholes.get(shard)) is None:
            whole = self._wholes[shard] = self.whole_of(link, owner, is_target)
        base = _base(link, whole)
        if link.derive is None:
            plain = base
        elif link.base is base and link.derived is not None:
            plain = link.derived
        else:
            with torch.inference_mode(False), torch.set_grad_enabled(base.requires_grad):
                plain = link.derive(base)
            link.base, link.derived = base, plain
        if link.derive is not None or isinstance(link.source, Shard):  # a weight itself must not hold on to them
            link.whole = whole
        if whole.is_lent and owner is not None and self.name not in operations.LOOKUPS:
            self.lenders.append(owner)
        writes = torch_private.write_count(plain)
        self.operands.append(_Operand(tensor, link, whole, base, plain, writes, owner))
        return plain

    def write_back(self, result: Any) -> None:
        may_all_change = operations.may_write_to_any(self.function, self.name)
        if may_all_change and isinstance(result, dist.Work):
            result.wait()
        changed = {
            operand.whole: operand
            for operand in self.operands
            if may_all_change
            or self._is_target(operand.given)
            or torch_private.write_count(operand.plain) != operand.writes
        }
        for whole, operand in changed.items():
            shard, values = whole.shard, whole.values.data
            if operand.base.shape != shard.layout.shape or not operand.base.is_contiguous():
                raise FsdpkitError(
                    f"{self.name}() would change the shape of a sharded tensor of {tuple(shard.layout.shape)} in "
                    "place. Change shapes before the recipe is applied, or use the method without the underscore."
                )
            if not whole.is_exact:  # by an operation that nothing says is a write: keep the digits of the rest
                shard.write_rounded(values)
            else:
                if (agreed := agree(shard, values)).data_ptr() != values.data_ptr():
                    values.copy_(agreed)
                shard.write(values)
            whole.version = shard.version

    def hand_over(self, result: Tensor, index: int | None, args: Any, kwargs: Any) -> Tensor:
        """A result as the script gets it."""
        for operand in self.operands:
            if result is operand.plain:
                if isinstance(operand.given, Sharded) and result.requires_grad and not operand.given.requires_grad:
                    _take_on_history(operand)
                return operand.given
        if type(result) not in (Tensor, torch.nn.Parameter) or result.layout is not torch.strided:
            return result
        if torch_private.in_functorch():
            return result
        storage = result.untyped_storage()
        operand = next((each for each in self.operands if each.plain.untyped_storage() is storage), None)
        if operand is None:
            return result
        link, has_gradient = operand.link, result.grad_fn is not None
        step = _step(self.function, args, kwargs, operand.plain, index)
        earlier = link.derive
        view = result.as_subclass(WholeView)
        view._link = Link(
            source=link.source if has_gradient else link.shard,
            derive=step if earlier is None else lambda base: step(earlier(base)),
            made_in=torch_private.backward_id() if operand.owner else None,
            is_exact=link.is_exact or isinstance(operand.given, Sharded),
            whole=operand.whole,
            base=operand.base if has_gradient else _base(Link(link.shard), operand.whole),
            derived=result,
        )
        return view

    def _is_target(self, tensor: Tensor) -> bool:
        if self.kwargs.get("out") is tensor:
            return True
        first = self.args[0] if self.args else next(iter(self.kwargs.values()))
        is_first = first is tensor or (isinstance(first, list | tuple) and any(each is tensor for each in first))
        reshapes_a_view = isinstance(tensor, WholeView) and self.name in operations.RESHAPES_IN_PLACE
        return is_first and not reshapes_a_view and writes_to_first(self.name)

    def whole_of(self, link: Link, owner: Owner | None, is_target: bool) -> Whole:
        shard, held = link.shard, link.whole
        shard.current()
        device = self._device(shard, owner)
        is_fresh = held is not None and (held.shard, held.version) == (shard, shard.version) and held.is_exact
        is_fresh = is_fresh and held is not None and not held.is_lent and held.values.device.type == device
        if owner is not None:
            exact = is_target or self._needs_digits(link, device)
            if not (exact and is_fresh) and (lent := owner.borrow(exact, is_target, self._is_needed_in_backward(link))):
                return lent
        if is_fresh and held is not None:
            return held
        if shard.layout.parts > 1 and owner is None:
            meet_before_collective(f"{self.name} of {tuple(shard.layout.shape)}")
        with torch.inference_mode(False), torch.no_grad(), torch_private.outside_functorch():
            values = shard.layout.gather(shard.local)
            return Whole(values if values.device.type == device else values.to(device), shard, shard.version)

    def _is_needed_in_backward(self, link: Link) -> bool:
        only_picks = self.name in operations.LOOKUPS or self.name in operations.PASSED_ON
        return not only_picks and not isinstance(link.source, Shard)

    def _needs_digits(self, link: Link, device: str) -> bool:
        """Whether the plain model would use a weight's fp32 digits here."""
        if self.name in operations.MATMULS:
            values = find_tensors((self.args, self.kwargs), objects_deep=0)
            others = (tensor for tensor in values if not isinstance(tensor, Sharded | WholeView))
            return not torch.is_autocast_enabled(device) and all(wide(each.dtype) == each.dtype for each in others)
        if link.is_exact or link.made_in is None:  # it calls itself fp32
            return True
        if self.name in operations.LOOKUPS or self.name in operations.PASSED_ON or "::" in self.name:
            return False
        # A hand-written kernel was given a 16-bit tensor, and relies on that in its forward and in its backward.
        is_saved = torch_private.backward_id() != link.made_in and not torch.is_grad_enabled()
        return not (torch_private.in_custom_function() or is_saved)

    def _device(self, shard: Shard, owner: Owner | None) -> str:
        """Where the shard is, except that an offloaded one comes to the GPU if the computation is there."""
        stored, computing = shard.local.device.type, shard.layout.mesh.device_type
        if stored == computing or owner is not None:
            return computing
        values = (*self.args, *self.kwargs.values())
        is_there = any(isinstance(value, Tensor) and value.device.type == computing for value in values)
        return computing if is_there or operations.may_write_to_any(self.function, self.name) else stored


def _lender(link: Link) -> Owner | None:
    """The weight whose gathered copy may serve, if its model is computing."""
    if STEP.optimizer is not None or not (owners := link.shard.live_owners()):
        return None
    owner = next((each for each in owners if each.parameter is link.source), owners[0])
    return owner if (owner.computing if link.made_in is not None else owner.in_pass) else None


def _base(link: Link, whole: Whole) -> Tensor:
    source = link.source
    if isinstance(source, Shard) or not (torch.is_grad_enabled() and source.requires_grad):
        return whole.values
    if id(source) not in whole.with_gradient:
        owner = source._owner and source._owner()
        with torch_private.outside_functorch():
            attached = owner.attach(whole.values) if owner else _Attach.apply(source, whole)
        whole.with_gradient[id(source)] = attached
    return whole.with_gradient[id(source)]


class _Attach(torch.autograd.Function):
    """For a sharded tensor that needs a gradient and is no weight, such as the output of a custom Function."""

    @staticmethod
    def forward(ctx: Any, source: Sharded, whole: Whole) -> Tensor:
        ctx.device = source.device
        if source.is_leaf:  # its `.grad` will be this rank's own
            whole.shard.layout.ranks.have_own_gradients = True
        return whole.values.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.to(ctx.device), None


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
    is_stored_dtype = place == 0 and link is not None and link.made_in is not None and like.is_floating_point()
    dtype = link.shard.local.dtype if is_stored_dtype and not torch_private.in_custom_function() else like.dtype
    return [*args[:place], torch.empty((), dtype=dtype, device=like.device).expand(like.shape), *args[place + 1 :]]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _in_plain_dtype(result: Tensor, name: str, table: _Operand) -> Tensor:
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
        view._link = None


def _take_on_history(operand: _Operand) -> None:
    """After `total += weight` with gradients on, `total` must pass gradients on, which only a whole tensor can."""
    tensor, whole = operand.given, operand.whole
    torch_private.exchange_contents(tensor, operand.plain.view_as(operand.plain))
    link_to(tensor, Link(vars(tensor).pop("_shard"), whole=whole))


def _keep_writes_through_numpy(operand: _Operand) -> None:
    """An array is a snapshot, as one from a GPU is. What is written to it before the shard's next use is kept."""
    whole, shard = operand.whole, operand.whole.shard
    if shard.layout.parts == 1 or whole.is_lent or not whole.values.is_cpu:
        return
    rows, earlier = shard.layout.my_rows(whole.values), shard.before_use

    def take_writes() -> None:
        shard.before_use = earlier
        shard.current().data.copy_(rows)

    shard.before_use = take_writes
