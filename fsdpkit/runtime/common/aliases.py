"""Find the tensors that share memory with a weight, which moving or sharding the weight would part from it."""

import gc
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private


def find_storage_ties(model: nn.Module) -> dict[str, str]:
    """Weights that are tied through `.data`: from the name of each to that of the first with the same memory.

    Refuses a weight or a buffer that overlaps a weight in any other way.
    """
    by_storage: dict[torch.UntypedStorage, list[tuple[range, str, Tensor]]] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if _has_memory(tensor):
            by_storage.setdefault(tensor.untyped_storage(), []).append((_span(tensor), name, tensor))
    ties: dict[str, str] = {}
    for members in by_storage.values():
        reaching: list[tuple[range, str, Tensor]] = []  # the earlier ones that reach as far as this one's start
        for span, name, tensor in sorted(members, key=lambda member: member[0].start):
            reaching = [member for member in reaching if member[0].stop > span.start]
            for _, first_name, first in reaching:
                weights = [each for each in (first, tensor) if isinstance(each, nn.Parameter)]
                if len(weights) == 2 and _geometry(first) == _geometry(tensor):
                    ties[name] = ties.get(first_name, first_name)
                elif weights and _share_elements(first, tensor):
                    raise FsdpkitError(
                        f"`{name}` shares its memory with `{first_name}`, and a recipe cannot keep the two tied. For a "
                        "tie, hold one nn.Parameter and take the view in forward. For a copy, use .detach().clone()."
                    )
            reaching.append((span, name, tensor))
    return ties


def find_views(weights: Iterable[nn.Parameter]) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Each plain tensor in the process that is a view of one of `weights`, such as a `state_dict()` entry."""
    shared: dict[torch.UntypedStorage, list[nn.Parameter]] = {}
    for weight in filter(_has_memory, weights):
        shared.setdefault(weight.untyped_storage(), []).append(weight)
    shared = {storage: users for storage, users in shared.items() if torch_private.storage_users(users[0]) > len(users)}
    # Nothing leads from a storage to its tensors, so this takes a walk over all objects, which is rarely needed.
    for tensor in [each for each in gc.get_objects() if type(each) is Tensor] if shared else ():
        if _has_memory(tensor) and not torch_private.is_functorchs(tensor):
            for weight in shared.get(tensor.untyped_storage(), ()):
                inner, outer = _span(tensor), _span(weight)
                is_inside = outer.start <= inner.start and inner.stop <= outer.stop
                if is_inside and tensor.dtype == weight.dtype and weight.is_contiguous():
                    yield weight, tensor
                    break


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested and tensor.numel() > 0


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _span(tensor: Tensor) -> range:
    """The bytes from its first element to its last."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Columns of one matrix lie between each other and share nothing."""
    if first.element_size() != second.element_size() or (first.is_contiguous() and second.is_contiguous()):
        return True
    start, stop = _span(first).start, max(_span(first).stop, _span(second).stop)
    marks = torch.zeros((stop - start) // first.element_size(), dtype=torch.bool, device="cpu")
    places = [
        marks.as_strided(t.shape, t.stride(), t.storage_offset() - first.storage_offset()) for t in (first, second)
    ]
    places[0].fill_(True)
    return bool(places[1].any())
