"""Composite operators that take another path on CUDA than on the CPU, with other memory or other dtypes.

A path gets the GPU and the operator's arguments, and returns NotImplemented where CUDA does as the CPU does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.cuda.ops import attention, recurrent
from fsdpkit.simulator.cuda.ops.calls import bind, clue_about, tensors_in
from fsdpkit.simulator.cuda.ops.fused import FusedKernel, can_fuse, run_fused
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal

aten = torch.ops.aten


def _dropout(gpu: int, input: Tensor, p: float, train: bool) -> Any:
    """Keeps a mask of bytes, not of floats. aten/src/ATen/native/Dropout.cpp."""
    return aten.native_dropout(input, p, train)[0] if train and 0 < p < 1 and input.numel() else NotImplemented


def _softmax(kernel: Any, gpu: int, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Goes from fp16 to fp32 without a copy. aten/src/ATen/native/SoftMax.cpp."""
    return kernel(input, dim, True) if input.dtype == torch.float16 and dtype == torch.float32 else NotImplemented


def _rms_norm(gpu: int, input: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    """One kernel, unless the dtypes differ. aten/src/ATen/native/layer_norm.cpp."""
    operands = [input] if weight is None else [input, weight]
    fits = list(input.shape[-len(shape) :]) == list(shape) and operands[-1].dtype == input.dtype
    if not (fits and input.is_floating_point() and can_fuse(*operands)):
        return NotImplemented
    kernel = FusedKernel(
        aten.rms_norm.default,
        lambda host, weight=None: [aten.rms_norm(host, shape, weight, eps)],
        [(input.shape, None)],
        kept_bytes=4 * input.shape[: -len(shape)].numel(),
    )
    return run_fused(kernel, *operands)[0]


def _one_hot(gpu: int, indices: Tensor, num_classes: int = -1) -> Any:
    """Does not read the indices to check them. aten/src/ATen/native/Onehot.cpp."""
    if num_classes < 1 or indices.dtype != torch.int64:
        return NotImplemented
    return indices.new_zeros(*indices.shape, num_classes).scatter_(-1, indices.unsqueeze(-1), 1)


def _ctc_loss(gpu: int, log_probs: Tensor, targets: Tensor, inputs: Tensor, outputs: Tensor, *rest: Any) -> Any:
    """Reads the lengths on the host, which torch does not do under a mode. aten/src/ATen/native/LossCTC.cpp."""
    return aten.ctc_loss.IntList(log_probs, targets, inputs.view(-1).tolist(), outputs.view(-1).tolist(), *rest)


def _fourier(operator: Any, gpu: int, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """cuFFT takes fp16, which the CPU refuses by its device. aten/src/ATen/native/SpectralOps.cpp."""
    if input.dtype not in (torch.float16, torch.complex32):
        return NotImplemented
    result = operator(input.to(torch.complex64 if input.is_complex() else torch.float32), *args, **kwargs)
    named = bind(operator, (input, *args), kwargs)
    length, dims = named.get("n", named.get("s")), named["dim"]
    dims = [dims] if isinstance(dims, int) else dims or range(-len(length or input.shape), 0)
    signal = input if result.is_complex() else result
    sizes = [length] if isinstance(length, int) else length or [signal.shape[dim] for dim in dims]
    if any(size & (size - 1) for size in sizes):
        message = "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision"
        clue = clue_about("input", input, Cause.DTYPE)
        raise refusal(RuntimeError(f"{message}, but got a signal size of {sizes}"), Cause.DTYPE, [clue])
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


_TRANSFORMS = [
    f"fft_{kind}{rank}" for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for rank in ("", 2, "n")
]
ON_CUDA: dict[Any, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.softmax.int: partial(_softmax, aten._softmax),
    aten.log_softmax.int: partial(_softmax, aten._log_softmax),
    aten.rms_norm.default: _rms_norm,
    aten.one_hot.default: _one_hot,
    aten.ctc_loss.Tensor: _ctc_loss,
    attention.OPERATOR: attention.attend,
    **recurrent.PATHS,
    **{(operator := getattr(aten, name).default): partial(_fourier, operator) for name in _TRANSFORMS},
}


def _choose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        gpu = max(devices.gpu_of(tensor.device) for tensor in tensors_in(args))
        on_gpu = gpu != HOST and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None
        if on_gpu and (result := ON_CUDA[operator](gpu, *args, **kwargs)) is not NotImplemented:
            return result
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def install(library: Any) -> None:
    # Inference mode skips autograd, where composites are taken apart. Let them pass the dispatch mode whole, to be
    # taken apart below it, so that their parts still meet autocast.
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    own_kernels = {*registered("CPU"), *registered("CompositeExplicitAutograd")}
    for name in set(registered("CompositeImplicitAutograd")) - own_kernels - set(registered("Python")):
        if name.startswith("aten::") and "sym_" not in name:
            library.m.impl(name.removeprefix("aten::"), "Python", torch.library.fallthrough_kernel, False)
    for operator in ON_CUDA:
        for key in ("AutogradCPU", "CPU"):
            library.impl(operator, partial(_choose, operator), key)
