"""Track which running statistics have drifted apart between ranks, each of which sees its own batch."""

from collections.abc import Sequence

import torch
from torch import nn


class RunningStatistics:
    def __init__(self, norms: Sequence[nn.Module]) -> None:
        self.norms: list[nn.Module] = []
        self._with_statistics: list[nn.Module] = []
        self.drifted: dict[nn.Module, None] = {}
        self.add(norms)

    def add(self, norms: Sequence[nn.Module]) -> None:
        self.norms += norms
        self._with_statistics += [norm for norm in norms if _statistics(norm)]

    def note_forward(self) -> None:
        self.drifted.update(dict.fromkeys(norm for norm in self._with_statistics if norm.training))

    @property
    def evaluating_with_drifted(self) -> bool:
        return not all(norm.training for norm in self.drifted)

    def take_drifted(self) -> list[torch.Tensor]:
        """The tensors to average in place. The caller does so."""
        norms, self.drifted = self.drifted, {}
        # Through .data, because a graph that is still needed may have saved them.
        return [statistic.data for norm in norms for statistic in _statistics(norm)]


def _statistics(norm: nn.Module) -> list[torch.Tensor]:
    return [buffer for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()]
