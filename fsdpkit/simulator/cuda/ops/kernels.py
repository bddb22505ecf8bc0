"""CPU stand-ins for what CUDA computes and the CPU cannot, or computes in another way. They get host tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdpkit.simulator.cuda.ops.calls import map_tensors, tensors_in
from fsdpkit.simulator.cuda.ops.dtype_rules import HALVES, MATRIX_PRODUCTS

Kernel = Callable[..., Any]  # called with the operator, then its arguments
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Accumulate in fp32 and round once, as CUDA does. Many CPUs have no 16-bit kernel, or a slow or faulty one."""
    operands = tensors_in(args)
    if not operands or operands[0].dtype not in _WIDER or "out" in kwargs:
        return operator(*args, **kwargs)
    result = operator(*map_tensors(_widen, args), **kwargs)
    if operator._schema.is_mutable:
        return args[0].copy_(result)
    real = torch.bfloat16 if operands[0].dtype == torch.bfloat16 else torch.float16
    narrower = {torch.float32: real, torch.complex64: torch.complex32}
    return map_tensors(lambda tensor: tensor.to(narrower.get(tensor.dtype, tensor.dtype)), result)


def _matrix_product(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if operator._overloadname != "dtype":
        return in_fp32(operator, *args, **kwargs)
    *operands, dtype = args
    return operator.overloadpacket(*map_tensors(_widen, operands), **kwargs).to(dtype)


def _batch_norm(operator: Any, input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """CUDA takes running statistics of any dtype, and keeps those of the batch in fp32."""
    widened = map_tensors(_widen, (input, weight, bias, mean, variance))
    output, *statistics = operator(*widened, *rest)
    if mean is not None:
        mean.copy_(widened[3])
        variance.copy_(widened[4])
    return output.to(input.dtype), *statistics


def _batch_norm_backward(operator: Any, *args: Any) -> Any:
    gradients = operator(*map_tensors(_widen, args))
    return None if gradients[0] is None else gradients[0].to(args[1].dtype), *gradients[1:]


def _softmax(operator: Any, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return operator(input.float() if half_to_float else input, dim, False)


def _softmax_backward(operator: Any, gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return operator(gradient, output, dim, gradient.dtype).to(input_dtype)


def _histc(operator: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's counts integers too."""
    return operator(input if input.is_floating_point() else input.double(), *args, **kwargs).to(input.dtype)


def _grouped_product(operator: Any, first: Tensor, second: Tensor, offsets: Any = None, *rest: Any) -> Tensor:
    """The meta kernel knows only Hopper's bf16 path. aten/src/ATen/native/GroupedMMUtils.h."""
    if not first.is_meta:
        return operator(first, second, offsets, *rest)
    groups = () if first.dim() != second.dim() else (len(first if offsets is None else offsets),)
    return first.new_empty((*groups, first.shape[-2], second.shape[-1]))


# SyncBatchNorm's five kernels, after aten/src/ATen/native/cuda/Normalization.cuh.
def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return _widen(vector).view(-1, *[1] * (input.dim() - 2))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _stats(_: Any, input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widen(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(_: Any, input: Tensor, means: Tensor, invstds: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    running_mean, running_variance, momentum, eps, counts = rest
    total = _widen(counts).sum()
    shares = _widen(counts)[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.pow(-2) - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_((variance * total / (total - 1)).to(running_variance.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(_: Any, input: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, eps: float) -> Tensor:
    output = (input - _per_channel(mean, input)) * _per_channel(invstd if weight is None else invstd * weight, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def _backward_reduce(_: Any, gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *rest: Any) -> Any:
    total = _widen(gradient).sum(_other_dims(input))
    centred_total = (gradient * (input - _per_channel(mean, input))).sum(_other_dims(input))
    return total, centred_total, centred_total * invstd, total.clone()


def _backward_input(_: Any, gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, *rest: Any) -> Tensor:
    weight, total, centred_total, counts = rest
    count = counts.sum()
    slope = _per_channel(invstd**2 * centred_total / count, input)
    residue = gradient - _per_channel(total / count, input) - (input - _per_channel(mean, input)) * slope
    return (residue * _per_channel(invstd if weight is None else invstd * weight, input)).to(input.dtype)


_KERNELS: dict[Kernel, str] = {
    _matrix_product: MATRIX_PRODUCTS,
    in_fp32: "convolution convolution_backward",
    _batch_norm: "native_batch_norm",
    _batch_norm_backward: "native_batch_norm_backward",
    _softmax: "_softmax _log_softmax",
    _softmax_backward: "_softmax_backward_data _log_softmax_backward_data",
    _histc: "histc",
    _grouped_product: "_grouped_mm",
    _stats: "batch_norm_stats",
    _gather_stats: "batch_norm_gather_stats_with_counts",
    _normalise: "batch_norm_elemt",
    _backward_reduce: "batch_norm_backward_reduce",
    _backward_input: "batch_norm_backward_elemt",
}
_BY_NAME = {name: kernel for kernel, names in _KERNELS.items() for name in names.split()}


def kernel_for(operator: Any) -> Kernel | None:
    return None if operator._overloadname.endswith("out") else _BY_NAME.get(operator._opname.removesuffix("_"))


def lacks_a_half_kernel(error: Exception, operands: list[Tensor]) -> bool:
    """The CPU lacks many 16-bit kernels that CUDA has. Those that CUDA lacks too are among the dtype rules."""
    return "not implemented for" in str(error) and operands[0].dtype in (*HALVES, torch.complex32)
