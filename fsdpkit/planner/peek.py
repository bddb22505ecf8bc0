"""Look at a loader's first batch, and leave the loader, its dataset and all random state as they were."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from fsdpkit.planner.isolation import IsolationError, run_in_a_copy
from fsdpkit.runtime.common.nested import find_tensors, map_tensors

_MOST_BATCHES = 16
_OVER_ALL_INDICES = (SequentialSampler, RandomSampler, DistributedSampler)

# Gives a batch, or raises IsolationError with the reason why there is none.
Look = Callable[[], Any]


def peek(get_loader: Callable[[], Any]) -> Look:
    """A way to a batch like the first or, where sizes vary, the largest of a few. Nothing is read until it is called.

    Even `get_loader` runs in another process, since it may be the user's `train_dataloader`.
    See Note [Reading a batch aside].
    """
    # A view would be pickled with the whole of the dataset's tensor.
    return partial(run_in_a_copy, lambda: map_tensors(torch.clone, _largest_batch(get_loader())))


def _largest_batch(loader: Any) -> Any:
    if not isinstance(loader, DataLoader):
        several = isinstance(loader, list | tuple | Mapping)
        raise IsolationError(
            f"the data comes from a {type(loader).__name__}, not from {'one' if several else 'a'} DataLoader"
        )
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        raise IsolationError("the dataset is iterable, and reading a stream may use it up for everyone")
    batches = []
    for indices in itertools.islice(_some_indices(loader), _MOST_BATCHES):
        if loader.batch_sampler is None:
            samples = dataset[indices]
        elif getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(indices)
        else:
            samples = [dataset[index] for index in indices]
        batches.append(loader.collate_fn(samples))
        if len(batches) == 2 and _elements(batches[0]) == _elements(batches[1]) and _takes_any_index(loader):
            break
    if not batches:
        raise IsolationError("the loader is empty")
    return max(batches, key=_elements)


def _some_indices(loader: Any) -> Iterable[Any]:
    """Those of batches from all over the dataset, which may be sorted by length. A sampler of the user's is asked."""
    if not _takes_any_index(loader):
        return loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    count, size = len(loader.dataset), 1 if loader.batch_sampler is None else loader.batch_sampler.batch_size
    starts = range(0, max(count - size, 0) + 1 if count else 0, max(size, count // _MOST_BATCHES))
    return starts if loader.batch_sampler is None else [list(range(s, min(s + size, count))) for s in starts]


def _takes_any_index(loader: Any) -> bool:
    if loader.batch_sampler is None:
        return type(loader.sampler) in _OVER_ALL_INDICES
    return type(loader.batch_sampler) is BatchSampler and type(loader.batch_sampler.sampler) in _OVER_ALL_INDICES


def _elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in find_tensors(batch))
