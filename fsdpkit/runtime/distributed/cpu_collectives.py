"""A reduce-scatter for CPU ranks. Gloo's own copies the whole buffer and all-reduces it: twice the traffic."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class RingReduceScatter:
    """Passes each rank's part once around the ring. For FSDP2's `set_custom_reduce_scatter`."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        rank, ranks = group.rank(), group.size()
        parts = input_tensor.view(ranks, -1)
        size = len(output_tensor)
        to_next = [size * (peer == (rank + 1) % ranks) for peer in range(ranks)]
        from_previous = [size * (peer == (rank - 1) % ranks) for peer in range(ranks)]
        for hop in range(1, ranks):
            dist.all_to_all_single(output_tensor, parts[rank - hop], from_previous, to_next, group=group)
            parts[rank - hop - 1].add_(output_tensor)
        torch.div(parts[rank], ranks if op == dist.ReduceOp.AVG else 1, out=output_tensor)
