"""Look at a loader's first batch without using up its data or any random state."""

import random
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset

from fsdpkit.runtime.common.nested import find_tensors

_MOST_BATCHES = 16


def peek(get_loader: Callable[[], Any]) -> Any:
    """A batch like the first or, where sizes vary, the largest of a few. None if there is no way to one.

    Neither the sampler nor the workers are started."""
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            return _largest_batch(get_loader())
    except Exception:  # a dataset may need its worker to have been set up, or have keys of another kind
        return None
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _largest_batch(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    dataset: Any = loader.dataset
    size = 1 if loader.batch_sampler is None else loader.batch_size or loader.batch_sampler.batch_size  # type: ignore[attr-defined]
    starts = range(0, max(len(dataset) - size, 0) + 1, max(size, len(dataset) // _MOST_BATCHES))
    batches = []
    for start in starts[:_MOST_BATCHES]:
        samples = [dataset[index] for index in range(start, min(start + size, len(dataset)))]
        batches.append(loader.collate_fn(samples[0] if loader.batch_sampler is None else samples))
        if len(batches) == 2 and _elements(batches[0]) == _elements(batches[1]):
            break
    return max(batches, key=_elements)


def _elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in find_tensors(batch))
