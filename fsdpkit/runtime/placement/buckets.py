"""Run a collective over many tensors, a bucket at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdpkit.plan.decisions import MIB
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.placement.weights import gradient_of, set_gradient

# All that a collective adds to the first GPU's memory.
_BUCKET_BYTES = 16 * MIB


@torch.no_grad()
def in_buckets(tensors: Iterable[Tensor], home: torch.device, collective: Callable[[Tensor], object]) -> None:
    """Change `tensors` in place. They pass through the first GPU, since a process group may be bound to it."""
    for bucket in _fill(part for tensor in tensors for part in _parts(tensor)):
        flat, pieces = _flat_like(bucket, home)
        torch_private.copy_each(pieces, bucket)
        collective(flat)
        torch_private.copy_each(bucket, pieces)


def average(flat: Tensor) -> None:
    dist.all_reduce(flat.div_(dist.get_world_size()))


class GradientBuckets:
    """Averages the gradients of one GPU's weights, beginning while backward still runs.

    Every rank sends the same buckets in the same order, early or at the end. A gradient moves into its bucket for
    good, so no memory is added.
    """

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self.weights = dict.fromkeys(weights)
        self._buckets = list(_fill(reversed(weights)))  # as backward reaches them, more or less
        self._numbers = {weight: number for number, bucket in enumerate(self._buckets) for weight in bucket}
        self.begin()

    def begin(self) -> None:
        self._awaited = [set(bucket) for bucket in self._buckets]
        self._sent: list[tuple[dist.Work, list[Tensor]]] = []
        # The gradients as the script may still have them. A part of its flat buffer is kept alive for it.
        self._originals: dict[int, tuple[ref[Tensor], Tensor | None]] = {}

    def holds(self, weight: nn.Parameter) -> bool:
        """Whether its gradient has been sent, and is not back yet."""
        return self._numbers.get(weight, len(self._sent)) < len(self._sent)

    def note(self, weight: nn.Parameter) -> None:
        """Its bucket waits for the next call, since the script's own hooks on this weight are still to run."""
        while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
            self._send()
        if weight in self._numbers:
            self._awaited[self._numbers[weight]].discard(weight)

    @torch.no_grad()
    def collect(self) -> list[Tensor]:
        """Give every weight its mean. Returns the gradients that grew after they were sent, as yet unaveraged."""
        while len(self._sent) < len(self._buckets):
            self._send()
        return self.take_back()

    @torch.no_grad()
    def take_back(self) -> list[Tensor]:
        """The same for the buckets that have been sent so far. Averaging a mean again later does it no harm."""
        grown = []
        for bucket, (work, means) in zip(self._buckets, self._sent, strict=False):
            work.wait()
            for weight, mean in zip(bucket, means, strict=True):
                if (later := gradient_of(weight)) is not None:  # a shared weight under reentrant checkpointing
                    mean.add_(later)
                if (original := self._originals[id(weight)][0]()) is not None:
                    mean = original if original is mean else original.copy_(mean)
                if later is not None:
                    grown.append(mean)
                set_gradient(weight, mean)
        self.begin()
        return grown

    @torch.no_grad()
    def _send(self) -> None:
        bucket = self._buckets[len(self._sent)]
        gradients = [torch.zeros_like(weight) if (own := gradient_of(weight)) is None else own for weight in bucket]
        if len(bucket) == 1 and gradients[0].is_contiguous():
            flat, pieces = gradients[0], gradients
        else:
            flat, pieces = _flat_like(bucket, bucket[0].device)
            torch_private.copy_each(pieces, gradients)
        for weight, own in zip(bucket, gradients, strict=True):
            self._originals[id(weight)] = ref(own), None if torch_private.view_base(own) is own else own
            set_gradient(weight, None)
        self._sent.append((dist.all_reduce(flat.div_(dist.get_world_size()), async_op=True), pieces))


def _fill(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """A larger tensor is a bucket of its own."""
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, filled = filling.get(tensor.dtype, ([], 0))
        if bucket and filled + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(tensor)
        filling[tensor.dtype] = bucket, filled + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def _parts(tensor: Tensor) -> Iterable[Tensor]:
    return tensor.chunk(-(-tensor.nbytes // _BUCKET_BYTES)) if tensor.nbytes > _BUCKET_BYTES else [tensor]


def _flat_like(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """A buffer, and a view of it for each tensor, laid out as that is: fused optimizers need channels-last kept."""
    flat = torch.empty(sum(tensor.numel() for tensor in tensors), dtype=tensors[0].dtype, device=device)
    pieces, start = [], 0
    for tensor in tensors:
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        pieces.append(flat.as_strided(tensor.shape, dense.stride(), start).detach())  # which autograd takes for no view
        start += tensor.numel()
    return flat, pieces
