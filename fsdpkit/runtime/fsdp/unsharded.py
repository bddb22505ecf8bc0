"""The whole weights that a model computes with, and how their gradients and edits find their way back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.fsdp import gradient_hooks
from fsdpkit.runtime.fsdp.shards import local, my_rows
from fsdpkit.runtime.fsdp.units import Gradients, Unit

# Takes the gradients, and says of each weight whether backward wants one, be it used or not.
OnGradients = Callable[[Gradients, list[bool]], None]


class WholeWeight(nn.Parameter):
    """What `module.weight` is while the model computes. Ops on it cost no more than on a plain tensor."""

    master: nn.Parameter
    _writes: int
    _before_edit: torch.Tensor | None = None

    @staticmethod
    def of(values: torch.Tensor, master: nn.Parameter) -> "WholeWeight":
        whole = WholeWeight(values.detach(), requires_grad=False)
        whole.master, whole._writes = master, torch_private.write_count(whole)
        return whole

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        return self.master.grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.master.grad = gradient

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        # Autograd does not count writes through .data, so keep what is needed to notice them.
        values = torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]
        if self._before_edit is None:
            self._before_edit = my_rows(values, self.master).clone()
        return values

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.data.copy_(values.detach())

    def keep_edits(self) -> None:
        """Write what the model changed in place, such as a clamp, to the master weight."""
        writes = torch_private.write_count(self)
        if writes == self._writes and self._before_edit is None:
            return
        shard = local(self.master).detach()
        after = my_rows(self.detach(), self.master).to(shard.device)
        before = shard.to(after.dtype) if self._before_edit is None else self._before_edit.to(shard.device)
        # Only what changed, so that the rest keeps its fp32 digits.
        shard.data.copy_(torch.where(after != before, after, shard))
        self._writes, self._before_edit = writes, None


class _Lend(torch.autograd.Function):
    """One node for a whole unit. Autograd runs it exactly when the last use has given its gradient."""

    @staticmethod
    def forward(ctx: Any, unit: Unit, on_gradients: OnGradients, *masters: nn.Parameter) -> Any:
        ctx.on_gradients = on_gradients
        ctx.set_materialize_grads(False)
        wholes = tuple(map(WholeWeight.of, unit.wholes, masters))
        ctx.mark_non_differentiable(*(whole for whole in wholes if not whole.master.requires_grad))
        return wholes

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        try:
            wanted = [node is not None and torch_private.backward_reaches(node) for node, _ in ctx.next_functions]
        except RuntimeError as error:
            raise FsdpkitError(
                "torch.autograd.grad cannot return the gradient of a sharded weight. "
                "Call loss.backward(inputs=weights) and read their .grad."
            ) from error
        ctx.on_gradients(gradients, wanted)
        return (None,) * (2 + len(gradients))


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: WholeWeight) -> WholeWeight:
        return WholeWeight.of(whole.float(), whole.master)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class Loan:
    """A unit's whole weights for one pass. They stay valid when the unit is released and gathered again."""

    def __init__(self, unit: Unit, on_gradients: OnGradients) -> None:
        self.wholes: tuple[WholeWeight, ...] = _Lend.apply(unit, on_gradients, *unit.parameters)
        for whole in self.wholes:
            if whole.requires_grad:
                gradient_hooks.attach(whole.master, whole)
        self._widened: list[WholeWeight] = []

    def in_fp32(self, index: int) -> WholeWeight:
        self._widened.append(_Widen.apply(self.wholes[index]))
        return self._widened[-1]

    def keep_edits(self) -> None:
        """Call while the unit is still gathered."""
        for whole in (*self.wholes, *self._widened):
            whole.keep_edits()
        self._widened.clear()
