"""The dtypes that CUDA's kernels refuse. Some the CPU would take; the rest go unchecked when there are no values.

Paths are those of torch's source tree.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fsdpkit.simulator.cuda.ops.calls import Call, tensors_in
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal

Rule = Callable[[Call], None]
HALVES = (torch.float16, torch.bfloat16)
_NAMES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
    torch.bool: "Bool",
}


def name_of(tensor: Tensor) -> str:
    return _NAMES.get(tensor.dtype, str(tensor.dtype))


def _refuse(call: Call, message: str, *offenders: Tensor, error: type[Exception] = RuntimeError) -> Exception:
    return refusal(error(message), Cause.DTYPE, call.clues(Cause.DTYPE, offenders))


def _not_implemented(call: Call, tensor: Tensor, kernel: str | None = None) -> Exception:
    message = f"\"{kernel or call.name.strip('_')}_cuda\" not implemented for '{name_of(tensor)}'"
    return _refuse(call, message, tensor, error=NotImplementedError)


def matrix_product(call: Call) -> None:
    """One dtype, and no integers. aten/src/ATen/native/cuda/Blas.cpp."""
    *added, first, second = tensors_in(call.args)
    if first.dtype != second.dtype:
        message = f"mat1 and mat2 must have the same dtype, but got {name_of(first)} and {name_of(second)}"
        raise _refuse(call, message, first, second)
    if added and added[0].dtype != second.dtype and call.operator._overloadname != "dtype":
        message = f"self and mat2 must have the same dtype, but got {name_of(added[0])} and {name_of(second)}"
        raise _refuse(call, message, added[0], second)
    if not (first.is_floating_point() or first.is_complex()) and first.numel() and second.numel():
        raise _not_implemented(call, first, "addmm" if call.name == "mm" else None)


def convolution(call: Call) -> None:
    """aten/src/ATen/native/Convolution.cpp, check_input_same_type_as_parameters."""
    input = call.args[0]
    for role, other in zip(("weight", "bias"), call.args[1:3], strict=True):
        if other is not None and other.dtype != input.dtype:
            message = f"Input type ({input.type()}) and {role} type ({other.type()}) should be the same"
            raise _refuse(call, message, input, other)
    if not (input.is_floating_point() or input.is_complex()):
        raise _not_implemented(call, input)


def same_as_input(call: Call) -> None:
    """No fp32 weights on 16-bit input, as the CPU has. aten/src/ATen/native/cuda/{layer,group}_norm_kernel.cu."""
    input = call.tensors[0]
    for other in call.tensors:
        if other.dtype != input.dtype:
            raise _refuse(call, f"expected scalar type {name_of(input)} but found {name_of(other)}", input, other)


def batch_norm(call: Call) -> None:
    """aten/src/ATen/native: Normalization.cpp chooses between cudnn/BatchNorm.cpp and cuda/Normalization.cuh."""
    input, weight, bias, mean = call.args[:4]
    if weight is None:
        return
    if weight.dtype not in (input.dtype, torch.float32) or (input.dtype, weight.dtype) == (torch.double, torch.float):
        wanted = "Double" if input.dtype == torch.double else "Float"
        raise _refuse(call, f"Expected weight to have type {wanted} but got {name_of(weight)}", input, weight)
    takes_cudnn = (
        torch.backends.cudnn.enabled
        and bias is not None
        and input.dim() >= 3
        and torch.bfloat16 not in (input.dtype, weight.dtype)
        and weight.dtype != torch.float16
    )
    if takes_cudnn and mean is not None and mean.dtype != weight.dtype:
        message = (
            "Expected tensor for argument #2 'weight' to have the same type as tensor for argument #4 'running_mean'; "
            f"but type {weight.type()} does not equal {mean.type()} (while checking arguments for cudnn_batch_norm)"
        )
        raise _refuse(call, message, weight, mean)


def class_loss(call: Call) -> None:
    """aten/src/ATen/native/LossNLL.cpp and cuda/Loss.cu."""
    input, target, weight = call.args[:3]
    if target.dtype not in (torch.int64, torch.uint8):
        raise _refuse(call, f"expected scalar type Long but found {name_of(target)}", target)
    if weight is not None and weight.dtype != input.dtype:
        raise _refuse(call, f"expected scalar type {name_of(input)} but found {name_of(weight)}", input, weight)


def same_as_target(call: Call) -> None:
    """These do not promote. aten/src/ATen/native/cuda/Loss.cu; Lerp.cpp."""
    first, second = call.args[:2]
    if first.dtype != second.dtype:
        raise _refuse(call, f"Found dtype {name_of(second)} but expected {name_of(first)}", first, second)


def fits_the_dtype(call: Call) -> None:
    """c10/util/TypeCast.h, checked_convert."""
    tensor, value = call.args[0], call.args[-1]
    if (
        tensor.dtype in HALVES
        and isinstance(value, (int, float))
        and torch.finfo(tensor.dtype).max < abs(value) < math.inf
    ):
        raise _refuse(call, f"value cannot be converted to type c10::{name_of(tensor)} without overflow", tensor)


def unscale(call: Call) -> None:
    """Dispatches on the floating types and half alone. aten/src/ATen/native/cuda/AmpKernels.cu."""
    for gradient in call.args[0]:
        if gradient.dtype == torch.bfloat16:
            raise _not_implemented(call, gradient, call.name.removesuffix("_"))


def no_halves(call: Call) -> None:
    """cuSOLVER and MAGMA have no 16-bit routines. aten/src/ATen/native/cuda/linalg; cuda/DistanceKernel.cu."""
    for tensor in call.tensors:
        if tensor.dtype in HALVES:
            raise _not_implemented(call, tensor)


MATRIX_PRODUCTS = "mm addmm bmm baddbmm addbmm mv addmv dot vdot"
_RULES: dict[Rule, str] = {
    matrix_product: MATRIX_PRODUCTS,
    convolution: "convolution _convolution",
    same_as_input: "native_layer_norm native_group_norm",
    batch_norm: "native_batch_norm",
    class_loss: "nll_loss_forward nll_loss2d_forward",
    same_as_target: "binary_cross_entropy",
    fits_the_dtype: "masked_fill",
    unscale: "_amp_foreach_non_finite_check_and_unscale",
    no_halves: "linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_qr linalg_eig linalg_lstsq _linalg_svd "
    "_linalg_eigh _linalg_det _linalg_slogdet _linalg_solve_ex linalg_solve_triangular triangular_solve "
    "cholesky_solve cholesky_inverse geqrf _cdist_forward _pdist_forward _ctc_loss histc",
}
_BY_NAME = {name: rule for rule, names in _RULES.items() for name in names.split()}


def rule_for(name: str) -> Rule | None:
    return _BY_NAME.get(name.removesuffix("_"))
