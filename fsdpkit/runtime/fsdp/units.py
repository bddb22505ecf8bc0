"""The two homes of a weight: an FSDP2 unit, or a replica on every rank.

FSDP2 is applied to a holder of our own and not to the user's modules. Its hooks would have to guess
when weights are needed from the module tree; `Schedule` sees the reads, and only asks it to gather,
release and reduce.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    share_comm_ctx,
)

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.host_memory import return_freed_memory
from fsdpkit.runtime.common.nested import widen
from fsdpkit.runtime.distributed.cpu_collectives import RingReduceScatter

if TYPE_CHECKING:
    from fsdpkit.runtime.fsdp.unsharded import Debt
    from fsdpkit.runtime.fsdp.weights import ShardedWeight

Gradients = Sequence[torch.Tensor | None]


class _Holder(nn.Module):
    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            self.register_parameter(str(index), weight)

    def forward(self, token: torch.Tensor) -> torch.Tensor:
        return token.clone()


class ShardedUnit:
    """Weights that FSDP2 gathers at once. Every method but `release` is a collective."""

    def __init__(
        self,
        weights: list[nn.Parameter],
        dtype: torch.dtype,
        mesh: DeviceMesh,
        cpu_offload: bool,
        sibling: "ShardedUnit | None",
    ) -> None:
        """Empties `weights`, so that they are not held whole beside the first gather."""
        is_16_bit = dtype in (torch.float16, torch.bfloat16)
        holder: Any = fully_shard(
            _Holder(weights),
            mesh=mesh,
            reshard_after_forward=False,
            mp_policy=MixedPrecisionPolicy(
                param_dtype=dtype,
                reduce_dtype=torch.float32 if is_16_bit else dtype,
                cast_forward_inputs=False,
            ),
            offload_policy=CPUOffloadPolicy(mesh.device_type == "cuda") if cpu_offload else OffloadPolicy(),
        )
        self._holder: Any = holder
        if sibling is not None:  # one set of streams, and one reduction in flight
            share_comm_ctx([sibling._holder, self._holder])
        if mesh.device_type == "cpu":
            self._holder.set_custom_reduce_scatter(RingReduceScatter())
        self._holder.set_reshard_after_backward(False)
        self._holder.set_unshard_in_backward(False)
        self._holder.set_modules_to_backward_prefetch([self._holder])  # turns off FSDP's own guess
        self._sharded: list[Any] = list(self._holder.parameters())  # FSDP2's own, which nobody else sees
        for parameter in self._sharded:
            parameter.grad_dtype = None  # a frozen 16-bit weight may be unfrozen
        self.dtype = dtype
        self.weights: list[ShardedWeight] = []
        self.debts: WeakSet[Debt] = WeakSet()
        self._is_filled = False
        self.gathered_bytes = dtype.itemsize * sum(weight.numel() for weight in weights)
        weights.clear()
        return_freed_memory(self.gathered_bytes)

        # FSDP2 reduces when backward passes through its module. This graph is kept to be run for that.
        self._token_in = torch.zeros((), device=mesh.device_type, requires_grad=True)
        self._token_out = self._holder(self._token_in)
        # These keep their identity for good: FSDP2 frees and refills their storage.
        self.unsharded: list[torch.Tensor] = list(self._holder.parameters())
        self.release()
        # What FSDP2 gathers from. A weight's local shard is this very memory, unless its `.data` has been tied.
        self.buffers = [torch_private.share_of(parameter).detach() for parameter in self._sharded]
        return_freed_memory(self.gathered_bytes)

    def start_gather(self) -> None:
        self._fill_buffers()
        self._holder.unshard(async_op=True)

    def gather(self) -> None:
        """Gather, or finish what `start_gather` began."""
        self._fill_buffers()
        self._holder.unshard()

    def release(self) -> None:
        self._holder.reshard()
        self._is_filled = False

    def start_reducing(self, gradients: Gradients) -> None:
        """Average whole gradients over the ranks. FSDP2 adds the result in place to a gradient that there is."""
        mixed = len({gradient.dtype for gradient in gradients if gradient is not None}) > 1
        for weight, sharded, whole, gradient in zip(
            self.weights, self._sharded, self.unsharded, gradients, strict=True
        ):
            whole.grad_dtype = None  # 16 bits or, once accumulated, fp32
            whole.grad = widen(gradient) if mixed and gradient is not None else gradient
            if gradient is not None and (earlier := weight.gradient_shard) is not None:
                sharded.grad = torch_private.dtensor_over(earlier.local, earlier.layout.spec(earlier.local.dtype))
        self._run_backward(wait=False)

    def finish_reducing(self) -> list[torch.Tensor | None]:
        """Wait for the local shards of the gradients."""
        self._run_backward(wait=True)
        shards = [
            None if (gradient := each.grad) is None else torch_private.share_of(gradient) for each in self._sharded
        ]
        for sharded in self._sharded:
            sharded.grad = None
        return shards

    def _run_backward(self, wait: bool) -> None:
        self._holder.set_is_last_backward(wait)
        torch.autograd.grad(self._token_out, self._token_in, retain_graph=True)

    def _fill_buffers(self) -> None:
        if not self._is_filled:
            self._is_filled = True
            for weight, buffer in zip(self.weights, self.buffers, strict=True):
                if (local := weight.shard.current()) is not buffer:
                    buffer.data.copy_(local)


class Replicas:
    """Small weights that every rank keeps whole, and any that were added after the recipe."""

    dtype = torch.float32

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.weights: list[ShardedWeight] = []
        self.debts: WeakSet[Debt] = WeakSet()

    @property
    def unsharded(self) -> list[torch.Tensor]:
        # Through `.data`, so that a write through a weight's own `.data` does not count against a graph.
        return [weight.shard.current().data.to(self._device) for weight in self.weights]


Unit = ShardedUnit | Replicas
