"""16-bit matrix products and convolutions at fp32's speed, for the demo and the benchmarks.

Most laptops have no 16-bit instructions, and there torch's own kernels are 25 to 60 times slower than in fp32.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fsdpkit.runtime.common.nested import map_tensors, wide, widen

_OPERATORS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")


@contextmanager
def products_in_fp32() -> Iterator[None]:
    """Operands and results keep their 16 bits, as on a GPU, which also sums in fp32."""
    kernels = torch.library.Library("aten", "IMPL")  # they last as long as it does
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels
        for name in _OPERATORS:
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            kernels.impl(name, partial(_widened, stock), "CPU", with_keyset=True)
    yield


def _widened(stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    if wide(dtype) == dtype:
        return stock.call_boxed(keys, *args, **kwargs)
    return map_tensors(lambda tensor: tensor.to(dtype), stock.call_boxed(keys, *map_tensors(widen, args), **kwargs))
