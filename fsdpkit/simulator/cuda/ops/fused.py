"""Stand in for a fused CUDA kernel: its results and what it keeps for backward count, and its insides do not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fsdpkit.simulator.cuda.api import generators
from fsdpkit.simulator.cuda.devices import META
from fsdpkit.simulator.cuda.memory import accounting, storages
from fsdpkit.simulator.cuda.memory.storages import Values
from fsdpkit.simulator.cuda.ops import device_rules, shapes
from fsdpkit.simulator.cuda.ops.calls import Call
from fsdpkit.simulator.process.link import SIMULATION


@dataclass(frozen=True)
class FusedKernel:
    operator: Any
    compute: Callable[..., Sequence[Tensor]]  # from plain CPU tensors in at least fp32, differentiably
    results: Sequence[tuple[Sequence[int], Sequence[int] | None]]  # the shape and strides of each
    kept_bytes: int = 0  # for backward, besides the operands
    keeps_result: bool = False
    backward_scratch_bytes: int = 0
    is_random: bool = False
    refuses_backward: str | None = None


def run_fused(kernel: FusedKernel, *operands: Tensor) -> tuple[Tensor, ...]:
    return _Fused.apply(kernel, *operands)


def can_fuse(*operands: Tensor) -> bool:
    """Wrappers and function transforms need operators that they know."""
    plain = all(type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ for tensor in operands)
    return plain and not torch._C._are_functorch_transforms_active()


def _call(kernel: FusedKernel, operands: Sequence[Tensor]) -> Call:
    call = Call(kernel.operator, (), {}, list(operands), [storages.record_of(tensor) for tensor in operands])
    call.gpu = device_rules.strict(call)
    return call


def _on_host(operands: Sequence[Tensor]) -> list[Tensor]:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return [storages.on_host(t).to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in operands]


def _place(call: Call, layouts: Sequence[Tensor], computed: Sequence[Tensor | None] | None) -> list[Tensor]:
    placed = []
    with torch._C._AutoDispatchBelowADInplaceOrView():
        for position, layout in enumerate(layouts):
            record = call.record_for(layout.dtype, call.gpu, Values.REAL)
            if computed is None:
                placed.append(shapes.build(shapes.Shape.of(layout), record))
                continue
            host = torch.zeros_like(layout, device="cpu")
            placed.append(storages.adopt(host if (part := computed[position]) is None else host.copy_(part), record))
    return placed


def _layout(shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device=META)
    return torch.empty_strided(shape, strides, dtype=dtype, device=META)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: FusedKernel, *operands: Tensor) -> tuple[Tensor, ...]:
        with storages.unobserved():
            call = _call(kernel, operands)
            ctx.kernel, ctx.count = kernel, len(operands)
            ctx.seed = generators.next_seed(call.gpu) if kernel.is_random else 0
            computed = None
            if not SIMULATION.shapes_only:
                with generators.seeded(ctx.seed):
                    computed = kernel.compute(*_on_host(operands))
            results = _place(call, [_layout(*result, operands[0].dtype) for result in kernel.results], computed)
            record = call.record_for(torch.uint8, call.gpu, Values.HOLLOW)
            with torch._C._AutoDispatchBelowADInplaceOrView():
                nbytes = kernel.kept_bytes * any(ctx.needs_input_grad)
                kept = storages.tensor_on(
                    storages.borrowed_storage(record, nbytes, None), call.gpu, torch.uint8, 0, (nbytes,), (1,)
                )
        ctx.save_for_backward(*operands, kept, *(results[:1] if kernel.keeps_result else ()))
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        kernel, operands = ctx.kernel, ctx.saved_tensors[: ctx.count]
        if kernel.refuses_backward:
            raise RuntimeError(kernel.refuses_backward)
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        with storages.unobserved():
            call, computed = _call(kernel, operands), None
            if not SIMULATION.shapes_only:
                hosts = _on_host(operands)
                leaves = [hosts[position].requires_grad_() for position in wanted]
                # An outer checkpoint's hooks must not see this private graph.
                with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
                    with generators.seeded(ctx.seed):
                        results = kernel.compute(*hosts)
                    computed = torch.autograd.grad(results, leaves, _on_host(gradients), allow_unused=True)
            placed = _place(call, [torch.empty_like(shapes.on_meta(operands[i])) for i in wanted], computed)
            if kernel.backward_scratch_bytes:
                accounting.of(call.gpu).borrow(kernel.backward_scratch_bytes)
        by_position = dict(zip(wanted, placed, strict=True))
        return None, *(by_position.get(position) for position in range(len(operands)))
