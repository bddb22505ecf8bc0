"""Average gradients over the ranks: sharded units as backward leaves them, and all the rest at its end."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.runtime.common.nested import widen
from fsdpkit.runtime.common.statistics import RunningStatistics
from fsdpkit.runtime.common.syncing import Syncing
from fsdpkit.runtime.fsdp import gradient_hooks
from fsdpkit.runtime.fsdp.collective_order import CollectiveOrder
from fsdpkit.runtime.fsdp.shards import local, shard_like
from fsdpkit.runtime.fsdp.units import Gradients, Replicas, ShardedUnit, Unit


class Reduction(Syncing):
    def __init__(
        self,
        units: Sequence[ShardedUnit],
        replicas: Replicas,
        statistics: RunningStatistics,
        device: torch.device,
        may_defer: bool,
    ) -> None:
        self.statistics = statistics
        self.lockstep = CollectiveOrder(units)
        self._units, self._replicas, self._device, self._may_defer = units, replicas, device, may_defer
        self._parameters = [*(p for unit in units for p in unit.parameters), *replicas.parameters]
        # What has come in since the last finish():
        self._sums: dict[nn.Parameter, torch.Tensor] = {}  # whole gradients that are not yet averaged
        self._has_gradient: dict[nn.Parameter, bool] = {}  # False: only if another rank used the weight
        self._reducing: dict[ShardedUnit, None] = {}
        self._deferred: list[nn.Parameter] = []

    @torch.no_grad()
    def add(self, unit: Unit, gradients: Gradients, wanted: Sequence[bool]) -> None:
        self._forget_what_was_zeroed()
        for index, (parameter, gradient) in enumerate(zip(unit.parameters, gradients, strict=True)):
            if not (wanted[index] and parameter.requires_grad):
                continue
            had_gradient = self._has_gradient.get(parameter, parameter.grad is not None)
            self._has_gradient[parameter] = had_gradient or gradient is not None
            if gradient is None and isinstance(unit, ShardedUnit):
                gradient = torch.zeros_like(unit.wholes[index])  # ranks must reduce the same weights, used or not
            if gradient is not None:
                earlier = self._sums.get(parameter)
                self._sums[parameter] = gradient if earlier is None else widen(earlier) + gradient
        if isinstance(unit, ShardedUnit) and not self._defers:
            self._start_reducing(unit)

    @torch.no_grad()
    def end_backward(self) -> None:
        if not self._defers:
            self.finish()
            return
        self._forget_what_was_zeroed()
        self._deferred = list(self._has_gradient)
        for parameter in self._deferred:
            if parameter.grad is None:  # something for zero_grad() to remove, so that we can tell
                parameter.grad = torch.zeros_like(parameter)

    @torch.no_grad()
    def finish(self) -> None:
        """Complete the gradients. One all-reduce carries the replicas', norm statistics, and who used what."""
        self._forget_what_was_zeroed()
        if not self._has_gradient:
            return
        for unit in self._units:
            self._start_reducing(unit)
        for unit in self._reducing:
            unit.finish_reducing()
        replicas = [parameter for parameter in self._replicas.parameters if parameter.requires_grad]
        has_gradient = {parameter: parameter.grad is not None for parameter in replicas} | self._has_gradient
        sums = [self._sums[p] if p in self._sums else self._zeros(p) for p in replicas]
        self._sums, self._has_gradient, self._reducing = {}, {}, {}

        # Reading the flags stalls a GPU, so only a rank that left a weight unused does.
        used_all = all(has_gradient.values())
        flags = torch.ones(len(self._parameters), device=self._device)
        if not used_all:
            flags.copy_(torch.tensor([has_gradient.get(parameter, False) for parameter in self._parameters]))
        checksum = torch.full((), float(self.lockstep.checksum), device=self._device)
        flags, checksum, *means = self._average([flags, checksum, *sums])
        self.lockstep.compare(checksum)

        unused = set()
        if not used_all:
            shares = zip(self._parameters, flags.tolist(), strict=True)
            unused = {parameter for parameter, share in shares if not share and parameter in has_gradient}
        for parameter in unused:  # as on one device, so that weight decay leaves a layer that is never called alone
            parameter.grad = None
        for parameter, mean in zip(replicas, means, strict=True):
            if parameter.grad is not None:
                local(parameter.grad).add_(mean.to(parameter.device))
            elif parameter not in unused:
                parameter.grad = shard_like(mean, parameter)
        for parameter in self._parameters:
            if parameter in has_gradient and parameter not in unused:
                gradient_hooks.run_after_accumulation(parameter)

    def agree_on_statistics(self) -> None:
        """For forwards that no backward followed."""
        if self.statistics.drifted:
            self._average([])

    @property
    def _defers(self) -> bool:
        return self._may_defer and not self.syncing

    def _start_reducing(self, unit: ShardedUnit) -> None:
        gradients = [self._sums.pop(parameter, None) for parameter in unit.parameters]
        if any(gradient is not None for gradient in gradients):
            self.lockstep.note(unit)
            unit.start_reducing(gradients)
            self._reducing[unit] = None

    def _forget_what_was_zeroed(self) -> None:
        while self._deferred:
            if (parameter := self._deferred.pop()).grad is None:
                self._sums.pop(parameter, None)
                del self._has_gradient[parameter]

    def _zeros(self, parameter: nn.Parameter) -> torch.Tensor:
        return torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._device)

    @torch.no_grad()
    def _average(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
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
