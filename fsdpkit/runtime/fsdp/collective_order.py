"""Notice ranks that gathered or reduced different units. If the sizes match, no backend would complain."""

import torch

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.fsdp.units import ShardedUnit

_MODULUS = 4093  # small enough to be averaged exactly in fp32


class CollectiveOrder:
    def __init__(self) -> None:
        self.checksum = 0  # of the order of this rank's collectives
        self.units: dict[ShardedUnit, int] = {}  # all of the model's, and the number of each
        self._in_flight: tuple[torch.cuda.Event, torch.Tensor] | None = None

    def add(self, unit: ShardedUnit) -> None:
        self.units[unit] = len(self.units) + 1

    def note(self, unit: ShardedUnit) -> None:
        self.checksum = (self.checksum * 131 + self.units[unit]) % _MODULUS

    def compare(self, mean_checksum: torch.Tensor) -> None:
        """Raise if the ranks' mean is not our own checksum. A GPU's answer is read a step later, to spare a stall."""
        difference, self.checksum = mean_checksum - self.checksum, 0
        if difference.is_cuda:
            on_cpu, copied = difference.to("cpu", non_blocking=True), torch.cuda.Event()
            copied.record()
            earlier, self._in_flight = self._in_flight, (copied, on_cpu)
            if earlier is None:
                return
            earlier[0].synchronize()
            difference = earlier[1]
        if abs(difference.item()) > 0.01:
            raise FsdpkitError(
                "The ranks ran different parts of the model, so their weights and gradients were mixed up. Every rank "
                "must use the same units in the same order: draw choices such as layer dropping from one seed, or "
                "name the module around the branch in blocks= so that it lies in one unit."
            )
