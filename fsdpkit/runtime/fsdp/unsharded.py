"""The unsharded parameters that a model computes with, and the autograd node through which their gradients return.

One node lends a whole unit to a pass. Autograd runs it exactly when the last use of any of its weights has given its
gradient, which is the moment to reduce and to release. Every rank makes that node at its first read of the unit, so
the ranks reduce in one order even if they use different weights of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.fsdp.tensors.on_wholes import WholeView
from fsdpkit.runtime.fsdp.tensors.operands import Link
from fsdpkit.runtime.fsdp.tensors.shard import Shard, Whole
from fsdpkit.runtime.fsdp.tensors.tensor import marks_of
from fsdpkit.runtime.fsdp.units import Gradients, ShardedUnit, Unit

if TYPE_CHECKING:
    from fsdpkit.runtime.fsdp.weights import ShardedWeight

# Takes the weights that this backward wants a gradient for, be they used or not, and those gradients.
OnGradients = Callable[[Sequence["ShardedWeight"], Gradients], None]

# What belongs to the weight, and not to one pass's copy of it.
_OF_THE_WEIGHT = ("grad", "_grad", "register_hook", "register_post_accumulate_grad_hook", "requires_grad_")


class StandsForWeight:
    """`module.weight` in a pass is a result of autograd, but to the model it is the parameter."""

    parameter: Any
    grad_fn = None
    is_leaf = True
    grad_dtype = property(lambda self: self.dtype)  # which torch lets only a true leaf be asked

    def __getattr__(self, name: str) -> Any:
        """Marks that the model keeps on its weights, such as `_no_weight_decay`."""
        if name not in (marks := marks_of(vars(self)["parameter"])):
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return marks[name]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.parameter, name, value)


for _name in _OF_THE_WEIGHT:
    setattr(StandsForWeight, _name, property(lambda self, name=_name: getattr(self.parameter, name)))  # type: ignore


class UnshardedParameter(StandsForWeight, nn.Parameter):  # type: ignore[misc]
    """For stock layers, which only multiply by it, and for replicas, whose memory it shares. It costs nothing."""


class WatchedParameter(StandsForWeight, WholeView):  # type: ignore[misc]
    """For the model's own code, which may edit it, or keep it for later. See Note [Views]."""

    _is_param = True


@dataclass(eq=False)
class Debt:
    """The gradients that one node owes. It lives as long as the graph."""

    weights: Sequence["ShardedWeight"]
    on_gradients: OnGradients
    node: Callable[[], Any] = lambda: None
    paid_in: int | None = None  # which backward last ran the node
    uses: dict["ShardedWeight", tuple[Shard, int]] = field(default_factory=dict)  # its values then, and their version
    values_before_edit: dict["ShardedWeight", Tensor] = field(default_factory=dict)

    def note_edit(self, weight: "ShardedWeight") -> None:
        if weight in self.uses and self.paid_in is None and weight not in self.values_before_edit:
            self.values_before_edit[weight] = weight.shard.local.clone()


class UnshardedParameters:
    """Those of one unit, for one pass. They stay valid when the unit is released and gathered again."""

    def __init__(self, unit: Unit, on_gradients: OnGradients) -> None:
        self._debt = Debt(list(unit.weights), on_gradients)
        self._is_sharded = isinstance(unit, ShardedUnit)
        self.parameters = _lend(self._debt, unit.unsharded, UnshardedParameter)
        for lent, weight in zip(self.parameters, unit.weights, strict=True):
            vars(lent)["parameter"] = weight.parameter
        self._wholes: dict[ShardedWeight, Whole] = {}
        self._watched: dict[ShardedWeight, WatchedParameter] = {}

    def note_use(self, weight: "ShardedWeight") -> None:
        if self._is_sharded and weight not in self._debt.uses:
            self._debt.uses[weight] = (shard := weight.parameter._shard), shard.version

    def whole(self, weight: "ShardedWeight") -> Whole:
        if (whole := self._wholes.get(weight)) is None:
            lent, shard = self.parameters[weight.index], weight.shard
            whole = self._wholes[weight] = Whole(lent.detach(), shard, shard.version, True, not weight.is_rounded)
            if lent.requires_grad:
                whole.with_gradient[id(weight.parameter)] = lent
        whole.shard = weight.shard
        return whole

    def watched(self, weight: "ShardedWeight") -> WatchedParameter:
        if weight not in self._watched:
            lent = self.parameters[weight.index]
            with torch.inference_mode(False), torch.set_grad_enabled(lent.requires_grad):
                view = self._watched[weight] = lent.as_subclass(WatchedParameter)
            link = Link(weight.parameter, made_in=torch_private.backward_id())
            vars(view).update(parameter=weight.parameter, _link=link)
        return self._watched[weight]

    def follow(self, weight: "ShardedWeight", values: Tensor) -> None:
        """A replica has new memory, or was written to in RAM."""
        torch_private.STOCK_DATA.__set__(self.parameters[weight.index], values)
        self._wholes.pop(weight, None)


def lend_one(weight: "ShardedWeight", values: Tensor, on_gradients: OnGradients) -> Tensor:
    return _lend(Debt([weight], on_gradients), [values.data], Tensor)[0]


def widened(whole: Whole, weight: "ShardedWeight") -> Whole:
    """The 16-bit copy in the dtype of the weight, for a rank that cannot have the others' digits."""
    attached = {key: lent.to(weight.dtype) for key, lent in whole.with_gradient.items()}
    return Whole(whole.values.to(weight.dtype), whole.shard, whole.version, True, False, attached)


def _lend(debt: Debt, values: Sequence[Tensor], kind: type[Tensor]) -> tuple[Any, ...]:
    if debt.weights:
        debt.weights[0].unit.debts.add(debt)
    return _Lend.apply(debt, kind, values, *(weight.parameter for weight in debt.weights))


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, debt: Debt, kind: type[Tensor], values: Sequence[Tensor], *_parameters: Tensor) -> Any:
        ctx.debt, debt.node = debt, ref(ctx)
        ctx.set_materialize_grads(False)
        lent = tuple(each.detach() if kind is Tensor else kind(each.detach(), False) for each in values)  # type: ignore
        ctx.mark_non_differentiable(*(t for t, needs in zip(lent, ctx.needs_input_grad[3:], strict=True) if not needs))
        return lent

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        debt: Debt = ctx.debt
        debt.paid_in = torch_private.backward_id()
        _refuse_edits_since_forward(debt, given)
        weights, gradients, returned = [], [], [None] * len(given)
        for index, (weight, gradient, (node, _)) in enumerate(
            zip(debt.weights, given, ctx.next_functions, strict=True)
        ):
            try:
                if node is None or not torch_private.backward_reaches(node) or not weight.is_trainable:
                    continue
                is_accumulated = True
            except RuntimeError:  # it is one of the inputs of `autograd.grad`
                is_accumulated = False
            if weight.hooks:
                gradient = _through_hooks(debt, weight, gradient)
            if is_accumulated:
                weights.append(weight)
                gradients.append(gradient)
            elif gradient is not None:
                returned[index] = gradient.to(weight.shard.local.device, weight.dtype)  # type: ignore[call-overload]
        debt.on_gradients(weights, gradients)
        return None, None, None, *returned


def _through_hooks(debt: Debt, weight: "ShardedWeight", gradient: Tensor | None) -> Tensor | None:
    """Hooks see the sum of all uses, so it is held back while this backward has another node for the weight to run."""
    awaiting, weight.awaiting_hooks = weight.awaiting_hooks, None
    if awaiting is not None and awaiting[0] == debt.paid_in:
        gradient = awaiting[1] if gradient is None else awaiting[1] + gradient
    if gradient is None:
        return None
    for other in weight.unit.debts:
        is_open = other.paid_in != debt.paid_in and weight in other.weights
        if is_open and (node := other.node()) is not None and torch_private.backward_reaches(node):
            weight.awaiting_hooks = torch_private.backward_id(), gradient.to(weight.schedule.device, weight.dtype)
            return None
    return weight.run_hooks(gradient)


def _refuse_edits_since_forward(debt: Debt, gradients: Gradients) -> None:
    """Backward has gathered the new values, where on one device it would have the old ones.

    That is so for a weight whose `.data` was assigned, and for one that autocast would have copied. Otherwise a
    plain model's backward sees an edit too.
    """
    for weight, (used, version) in debt.uses.items():
        shard = weight.parameter._shard
        if shard is used and (shard.version == version or not weight.is_rounded):
            continue
        before, dtype = debt.values_before_edit.get(weight), weight.gathered_dtype
        differs = before is None or not torch.equal(before.to(dtype), shard.local.to(dtype))
        verdict = torch.full((), float(differs and gradients[weight.index] is not None), device=weight.schedule.device)
        dist.all_reduce(verdict)
        if verdict.item():
            raise FsdpkitError(
                f"`{weight.name}` was changed between a forward that used it and that forward's backward, which needs "
                "the old values. Run backward first, or compute with a changed copy and leave the weight as it is."
            )
