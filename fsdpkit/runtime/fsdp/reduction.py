"""Average gradients over the ranks: sharded units as backward leaves them, and all the rest at its end.

Note [Unfinished gradients]

Under `no_sync`, and after a backward that raised, whole gradients wait here and are not yet in `.grad`. Anything
that asks for `.grad`, assigns it, or uses a gradient that it took earlier first has them reduced: see `settle`. So a
script never sees the difference, and one that leaves its gradients alone while they accumulate pays nothing.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.common.nested import widen
from fsdpkit.runtime.common.statistics import RunningStatistics
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.fsdp.collective_order import CollectiveOrder
from fsdpkit.runtime.fsdp.tensors.shard import Shard, Sharded, meet_before_collective
from fsdpkit.runtime.fsdp.tensors.tensor import ShardedTensor
from fsdpkit.runtime.fsdp.units import Gradients, Replicas, ShardedUnit
from fsdpkit.runtime.parallel_model import GradientReduction

if TYPE_CHECKING:
    from fsdpkit.runtime.fsdp.weights import ShardedWeight


class Reduction(GradientReduction):
    def __init__(self, statistics: RunningStatistics, device: torch.device, may_defer: bool) -> None:
        self.statistics = statistics
        self.order = CollectiveOrder()
        self.replicas = Replicas(device)
        self.is_unfinished = False  # see Note [Unfinished gradients]
        self._device, self._may_defer = device, may_defer
        self._weights: list[ShardedWeight] = []
        self._hooked: dict[ShardedWeight, None] = {}
        # What has come in since the last finish():
        self._sums: dict[ShardedWeight, Tensor] = {}  # whole gradients that are not yet averaged
        self._used: dict[ShardedWeight, bool] = {}  # False: it has a gradient only if another rank used it
        self._reducing: dict[ShardedUnit, None] = {}
        self._accumulated: set[ShardedWeight] = set()  # in the running backward, for their hooks

    def add_weight(self, weight: "ShardedWeight") -> None:
        self._weights.append(weight)
        if weight.hooks_after:
            self.note_hooks(weight)

    def note_hooks(self, weight: "ShardedWeight") -> None:
        self._hooked[weight] = None

    def begin_backward(self) -> None:
        self._accumulated.clear()

    def add(self, weights: Sequence["ShardedWeight"], gradients: Gradients) -> None:
        with_graph = torch.is_grad_enabled()
        for weight, gradient in zip(weights, gradients, strict=True):
            self.is_unfinished = True
            if (shard := weight.gradient_shard) is not None and shard.before_use != self.settle:
                shard.current()
                if shard.before_use is not None:  # it still follows the memory of a larger plain tensor
                    raise FsdpkitError(
                        f"The gradient of `{weight.name}` was assigned a part of a flat buffer, in which a sharded "
                        "backward cannot accumulate. Call zero_grad() before backward, and copy to the buffer after it."
                    )
                shard.before_use = self.settle
            self._used[weight] = gradient is not None or self._used.get(weight, False)
            if gradient is None:
                continue
            if with_graph and gradient.requires_grad:
                earlier = weight.gradient_with_graph
                weight.gradient_with_graph = gradient if earlier is None else earlier + gradient
                gradient = gradient.detach()
            if isinstance(gradient, Sharded) or gradient.device != self._device:  # from a hook, or from RAM
                gradient = (gradient.full_tensor() if isinstance(gradient, ShardedTensor) else gradient).to(
                    self._device
                )
            earlier = self._sums.get(weight)
            self._sums[weight] = gradient if earlier is None else widen(earlier) + gradient

    def reduce_early(self, unit: ShardedUnit, weights: Sequence["ShardedWeight"]) -> None:
        """Backward is done with `unit`, and wanted gradients for `weights` of it."""
        for weight in weights:
            if weight not in self._sums:  # ranks must reduce the same weights, used or not
                self._sums[weight] = self._zeros(weight, unit.dtype)
        if not self._defers:
            self._start_reducing(unit)

    def end_backward(self) -> None:
        if self._defers:
            return
        self.finish()
        in_order = reversed(self._weights) if self._accumulated else ()  # as backward reaches them, more or less
        for weight in [weight for weight in in_order if weight in self._accumulated]:
            for hook in list(weight.hooks_after.values()):
                hook(weight.parameter)

    def settle(self) -> None:
        """The script is about to use a gradient. See Note [Unfinished gradients]."""
        meet_before_collective("gradients that are still to be averaged")
        self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        """Complete the gradients. One all-reduce carries the replicas', norm statistics, and who used what."""
        if not self.is_unfinished:
            return
        self.is_unfinished = False
        for unit in self.order.units:
            self._start_reducing(unit)
        shards: dict[ShardedWeight, Tensor | None] = {}
        for unit in self._reducing:
            shards.update(zip(unit.weights, unit.finish_reducing(), strict=True))
        replicas = [weight for weight in self.replicas.weights if weight.is_trainable]
        used = dict.fromkeys(replicas, False) | self._used
        sums = [self._sums[each] if each in self._sums else self._zeros(each, each.dtype) for each in replicas]
        self._sums, self._used, self._reducing = {}, {}, {}

        # Reading the flags stalls a GPU, so only a rank that left a weight unused does.
        used_all = all(used.values())
        flags = torch.ones(len(self._weights), device=self._device)
        if not used_all:
            flags.copy_(torch.tensor([used.get(weight, False) for weight in self._weights]))
        checksum = torch.full((), float(self.order.checksum), device=self._device)
        flags, checksum, *means = self._average([flags, checksum, *sums])
        if not used_all:
            shares = dict(zip(self._weights, flags.tolist(), strict=True))
            used = {weight: bool(shares[weight]) for weight in used}
        shards.update(zip(replicas, means, strict=True))
        for weight, is_used in used.items():
            # A weight that no rank used gets no gradient, as on one device, so that weight decay leaves it alone.
            self._accumulate(weight, shards.get(weight) if is_used else None)
        self.order.compare(checksum)

    def agree_on_statistics(self) -> None:
        """For forwards that no backward followed."""
        if self.statistics.drifted:
            self._average([])

    def agree_before_saving(self) -> None:
        wait_for_all_ranks()
        self.agree_on_statistics()

    @property
    def _defers(self) -> bool:
        return self._may_defer and not self.syncing and not any(weight.hooks_after for weight in self._hooked)

    def _accumulate(self, weight: "ShardedWeight", local: Tensor | None) -> None:
        parameter, shard = weight.parameter, weight.gradient_shard
        if shard is not None:
            shard.before_use = None
            shard.version += 1
        if local is None:
            return
        like = parameter._shard
        if shard is None:
            parameter._gradient = ShardedTensor.over(
                Shard(local.to(like.local.device, weight.dtype), like.layout, True)
            )
        elif local is not shard.local:  # else FSDP2 has added to it
            shard.local.add_(local.to(like.local.device))
        if weight.gradient_with_graph is not None:
            own, weight.gradient_with_graph = weight.gradient_with_graph, None
            with torch.enable_grad():
                parameter._gradient = _Averaged.apply(own, weight.gradient_shard)
        if weight.hooks_after:
            self._accumulated.add(weight)

    def _start_reducing(self, unit: ShardedUnit) -> None:
        gradients = [self._sums.pop(weight, None) for weight in unit.weights] if self._sums else []
        if any(gradient is not None for gradient in gradients):
            self.order.note(unit)
            with torch.no_grad():
                unit.start_reducing(gradients)
            self._reducing[unit] = None

    def _zeros(self, weight: "ShardedWeight", dtype: torch.dtype) -> Tensor:
        return torch.zeros(weight.shard.layout.shape, dtype=dtype, device=self._device)

    @torch.no_grad()
    def _average(self, tensors: list[Tensor]) -> list[Tensor]:
        """The means of `tensors`. Running statistics ride along, and are averaged in place."""
        statistics = self.statistics.take_drifted()
        everything = [*tensors, *statistics]
        flat = torch.cat([tensor.reshape(-1) for tensor in everything])
        dist.all_reduce(flat)
        pieces = flat.div_(dist.get_world_size()).split([tensor.numel() for tensor in everything])
        means = [piece.view(tensor.shape).to(tensor.dtype) for piece, tensor in zip(pieces, everything, strict=True)]
        for statistic, mean in zip(statistics, means[len(tensors) :], strict=True):
            statistic.copy_(mean)
        return means[: len(tensors)]


class _Averaged(torch.autograd.Function):
    """`.grad` after backward(create_graph=True). Each rank differentiates its own part, and that is averaged later."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, mean: Shard) -> Tensor:
        ctx.device, ctx.dtype = own.device, own.dtype
        return ShardedTensor.over(mean)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        whole = gradient.full_tensor() if isinstance(gradient, ShardedTensor) else gradient
        return whole.to(ctx.device, ctx.dtype), None
