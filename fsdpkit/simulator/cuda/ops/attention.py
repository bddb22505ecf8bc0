"""CUDA's choice of attention kernel, after aten/src/ATen/native/transformers/cuda/sdp_utils.cpp."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as backends

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.ops import shapes
from fsdpkit.simulator.cuda.ops.calls import bind, clue_about
from fsdpkit.simulator.cuda.ops.dtype_rules import HALVES
from fsdpkit.simulator.cuda.ops.fused import FusedKernel, can_fuse, run_fused
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default


def attend(gpu: int, *args: Any, **kwargs: Any) -> Any:
    query, key, value, mask, dropout, is_causal, scale, enable_gqa = bind(OPERATOR, args, kwargs).values()
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    if not can_fuse(*operands) or (is_causal and mask is not None):
        return NotImplemented
    _check_dtypes(query, key, value, mask)
    options = {"dropout_p": dropout, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    backend = _choose(devices.hardware(gpu).capability, query, key, value, mask, enable_gqa)
    if mask is not None and mask.dtype == torch.bool:
        operands[3] = torch.where(mask, query.new_zeros(()), -math.inf)
    if backend == "math":
        return torch.ops.aten._scaled_dot_product_attention_math(*operands, **options)[0]

    batch, heads, length, _ = query.shape
    scores = (batch, heads, length, key.shape[2])
    if mask is not None and torch.broadcast_shapes(mask.shape, scores) != scores:
        raise RuntimeError(f"A mask of size {list(mask.shape)} does not fit attention scores of {list(scores)}")
    width = value.shape[3]
    strides: tuple[int, ...] = (length * heads * width, width, heads * width, 1)
    if backend == "flash":
        strides = torch.empty_like(shapes.on_meta(query)).stride()
    kernel = FusedKernel(
        OPERATOR,
        lambda *hosts: [OPERATOR(*hosts, **options)],
        [((batch, heads, length, width), strides)],
        kept_bytes=4 * batch * heads * length,  # each row's log-sum-exp
        keeps_result=True,
        backward_scratch_bytes=4 * query.numel(),  # the query's gradient is summed in fp32
        is_random=dropout > 0,
    )
    return run_fused(kernel, *operands)[0]


def _check_dtypes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    """aten/src/ATen/native/transformers/attention.cpp, validate_sdpa_input."""
    if not query.dtype == key.dtype == value.dtype:
        offenders = {"query": query, "key": key, "value": value}
        found = ", ".join(f"{name}.dtype: {tensor.dtype}" for name, tensor in offenders.items())
        message = f"Expected query, key, and value to have the same dtype, but got {found} instead."
    elif mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        offenders = {"query": query, "attn_mask": mask}
        message = f"Expected attn_mask dtype to be bool or float or to match query dtype, but got {mask.dtype}."
    else:
        return
    clues = [clue_about(name, tensor, Cause.DTYPE) for name, tensor in offenders.items()]
    raise refusal(RuntimeError(message), Cause.DTYPE, clues)


def _choose(capability: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, mask: Any, gqa: bool) -> str:
    operands = (query, key, value)
    dense = (
        all(tensor.dim() == 4 and tensor.numel() and tensor.stride(-1) == 1 for tensor in operands)
        and query.shape[0] == key.shape[0]
        and key.shape[:3] == value.shape[:3]
        and query.shape[3] == key.shape[3]
    )
    if dense:
        width, is_half, is_ampere = query.shape[3], query.dtype in HALVES, capability >= (8, 0)
        same_heads = query.shape[1] == key.shape[1]
        heads_fit = same_heads or (gqa and query.shape[1] % key.shape[1] == 0)
        for_flash = is_half and is_ampere and heads_fit and width == value.shape[3] and width <= 256
        if for_flash and mask is None and backends.flash_sdp_enabled():
            return "flash"
        # Hopper and later take cuDNN's kernel, which is like flash attention with a mask.
        prefers_cudnn = capability >= (9, 0) or not backends.math_sdp_enabled()
        if for_flash and width % 8 == 0 and prefers_cudnn and backends.cudnn_sdp_enabled():
            return "flash"
        has_kernel = query.dtype in (torch.float32, torch.float16) or (is_half and is_ampere)
        grain = (8 if is_half else 4) if is_ampere else (8 if is_half and capability >= (7, 0) else 1)
        aligned = width % grain == value.shape[3] % grain == 0
        if has_kernel and same_heads and aligned and backends.mem_efficient_sdp_enabled():
            return "efficient"
    if not backends.math_sdp_enabled():
        raise refusal(RuntimeError("No available kernel. Aborting execution."), Cause.DTYPE)
    return "math"
