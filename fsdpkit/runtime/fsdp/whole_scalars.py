"""Make a statistic of a sharded tensor, such as a gradient's norm, that of the whole tensor."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.distributed.ranks import is_our_mesh
from fsdpkit.runtime.fsdp.shards import gather_whole, local

_STATISTICS = {"norm", "linalg_norm", "linalg_vector_norm", "sum", "mean", "std", "var", "min", "max", "any", "all"}


def make_numbers_whole() -> None:
    """`gradient.norm().item()` would give one rank's part, to a log or to a hand-written clipping."""
    torch_private.intercept_conversion_to_numbers(_plain_scalar)


def _plain_scalar(tensor: DTensor) -> torch.Tensor:
    if tensor.ndim or not is_our_mesh(tensor.device_mesh):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        wait_for_all_ranks()
        return gather_whole(tensor)
    return local(tensor).detach()


class _WholeScalars(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_statistic = isinstance(result, DTensor) and result.ndim == 0 and function.__name__ in _STATISTICS
        return gather_whole(result) if is_statistic else result


def with_whole_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inside `function`, statistics are ordinary tensors, as loggers need. Every rank must compute them."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _WholeScalars():
            return function(*args, **kwargs)

    return run
