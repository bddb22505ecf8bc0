"""Send a workload to another process, without its weights."""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from fsdpkit.planner.search.muting import mute
from fsdpkit.planner.search.workload import Workload, is_from_gpu, mark_origin

_MOST_FLOATS, _MOST_INTEGERS = 2**14, 2**24  # what the simulator would keep values for


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, because a script's own classes cannot be imported elsewhere."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        is_small = value.numel() <= (_MOST_FLOATS if value.is_floating_point() else _MOST_INTEGERS)
        values = value.detach().cpu().flatten().tolist() if is_small and not value.is_meta else None
        trains = value.requires_grad if isinstance(value, nn.Parameter) else None
        return _rebuild, (tuple(value.shape), value.dtype, values, trains, is_from_gpu(value))


def _rebuild(shape: Any, dtype: torch.dtype, values: Any, trains: bool | None, from_gpu: bool) -> Tensor:
    """`trains` is None for what is no parameter."""
    tensor = torch.zeros(shape, dtype=dtype) if values is None else torch.tensor(values, dtype=dtype).view(shape)
    return mark_origin(tensor if trains is None else nn.Parameter(tensor, trains), from_gpu)


def pack(workload: Workload) -> bytes:
    _Pickler(file := io.BytesIO()).dump(workload)
    return file.getvalue()


def unpack(content: bytes) -> Workload:
    """For the search's own process, which the workload may mute."""
    workload: Workload = pickle.loads(content)
    if workload.is_muted:
        mute()
    return workload
