"""Find the plain tensors that stand for the operands of one operation, and write back those that it changes.

See Note [Views] in `on_wholes.py`, which makes the views and runs the operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import find_tensors, wide
from fsdpkit.runtime.common.operation_names import writes_to_first
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.agreement import as_bytes, from_first_rank, mean_over_ranks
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


class Linked(Tensor):
    """What is known here of a WholeView, which adds the methods."""

    _link: Link | None = None  # None once it has been made a tensor in its own right


@dataclass(frozen=True)
class Operand:
    given: Tensor
    link: Link
    whole: Whole
    base: Tensor  # the whole tensor, with or without a way back for gradients
    plain: Tensor
    writes: int
    owner: Owner | None  # in a pass


@dataclass(eq=False)
class Call:
    function: Any
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[Operand] = field(default_factory=list)
    lenders: list[Owner] = field(default_factory=list)
    _wholes: dict[Shard, Whole] = field(default_factory=dict)

    def resolve(self, tensor: Tensor) -> Tensor:
        """The plain tensor to compute with in its place."""
        if isinstance(tensor, Sharded):
            link = Link(tensor)
        elif not isinstance(tensor, Linked):
            return tensor
        elif tensor._link is None:
            with torch_private.subclasses_off():
                return tensor.as_subclass(Tensor)
        else:
            link = tensor._link
        shard, owner = link.shard, lender_of(link)
        is_target = self._is_target(tensor)
        if (whole := self._wholes.get(shard)) is None:
            whole = self._wholes[shard] = self.whole_of(link, owner, is_target)
        base = base_of(link, whole)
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
        self.operands.append(Operand(tensor, link, whole, base, plain, writes, owner))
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
                if isinstance(operand.given, Sharded) and not (shard.owners or shard.is_gradient):
                    # The script's own tensor, such as a clone, goes on as a plain one.
                    torch_private.exchange_contents(operand.given, operand.plain.clone())
                    torch_private.set_class(operand.given, Tensor)
                    vars(operand.given).clear()
                    continue
                raise FsdpkitError(
                    f"{self.name}() would change the shape of a sharded tensor of {tuple(shard.layout.shape)} in "
                    "place. Change shapes before the recipe is applied, or use the method without the underscore."
                )
            if not whole.is_exact:  # by an operation that nothing says is a write: keep the digits of the rest
                shard.write_rounded(values)
            elif is_each_ranks_own(shard, values):
                shard.keep_own(values)
            else:
                if (agreed := agree(shard, values)).data_ptr() != values.data_ptr():
                    values.copy_(agreed)
                shard.write(values)
            whole.version = shard.version

    def _is_target(self, tensor: Tensor) -> bool:
        if self.kwargs.get("out") is tensor:
            return True
        first = self.args[0] if self.args else next(iter(self.kwargs.values()))
        is_first = first is tensor or (isinstance(first, list | tuple) and any(each is tensor for each in first))
        reshapes_a_view = isinstance(tensor, Linked) and self.name in operations.RESHAPES_IN_PLACE
        return is_first and not reshapes_a_view and writes_to_first(self.name)

    def whole_of(self, link: Link, owner: Owner | None, is_target: bool) -> Whole:
        shard, held = link.shard, link.whole
        shard.current()
        device = self._device(link, owner)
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
        if self.name in operations.MATMULS and self.kwargs.get("out") is None:  # which autocast leaves alone
            values = find_tensors((self.args, self.kwargs), objects_deep=0)
            others = (tensor for tensor in values if not isinstance(tensor, Sharded | Linked))
            return not torch.is_autocast_enabled(device) and all(wide(each.dtype) == each.dtype for each in others)
        if link.is_exact or link.made_in is None:  # it calls itself fp32
            return True
        widens = self.name == "to" and any(each is torch.float32 for each in (*self.args, *self.kwargs.values()))
        if not widens and (self.name in operations.LOOKUPS or self.name in operations.PASSED_ON or "::" in self.name):
            return False
        # A hand-written kernel was given a 16-bit tensor, and relies on that in its forward and in its backward.
        is_saved = torch_private.backward_id() != link.made_in and not torch.is_grad_enabled()
        return not (torch_private.in_custom_function() or is_saved)

    def _device(self, link: Link, owner: Owner | None) -> str:
        """Where the shard is, except that an offloaded one comes to the GPU if the computation is there."""
        stored, computing = link.shard.local.device.type, link.shard.layout.mesh.device_type
        if stored == computing or owner is not None or operations.may_write_to_any(self.function, self.name):
            return computing
        tensors = find_tensors((self.args, self.kwargs), objects_deep=0)
        others = {each.device.type for each in tensors if not isinstance(each, Sharded) and each.ndim}
        is_for_a_loss = not isinstance(link.source, Shard) and torch.is_grad_enabled() and link.source.requires_grad
        return computing if computing in others or (is_for_a_loss and not others) else stored


def lender_of(link: Link) -> Owner | None:
    """The weight whose gathered copy may serve, if its model is computing."""
    if STEP.optimizer is not None or not (owners := link.shard.live_owners()):
        return None
    owner = next((each for each in owners if each.parameter is link.source), owners[0])
    return owner if (owner.computing if link.made_in is not None else owner.in_pass) else None


def base_of(link: Link, whole: Whole) -> Tensor:
    source = link.source
    if isinstance(source, Shard) or not (torch.is_grad_enabled() and source.requires_grad):
        return whole.values
    if id(source) not in whole.with_gradient:
        owner = source._weight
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


def is_each_ranks_own(shard: Shard, values: Tensor) -> bool:
    """A collective, as a rule. A script may sum its own batches in a `zeros_like(weight)`, to reduce them later."""
    layout = shard.layout
    if shard.owners or shard.is_gradient or layout.mesh.size() == 1:
        return False
    if layout.is_own or STEP.optimizer is not None:
        return layout.is_own
    meet_before_collective(f"a write to {tuple(layout.shape)}")
    first = from_first_rank(values, layout.mesh.device_type)
    differs = as_bytes(first).ne(as_bytes(values.to(first.device).contiguous())).any().float()
    return bool(mean_over_ranks(differs, first.device) > 0)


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
