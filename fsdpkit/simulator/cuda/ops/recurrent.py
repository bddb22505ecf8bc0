"""cuDNN's recurrent layers: one kernel for the whole sequence. After aten/src/ATen/native/cudnn/RNN.cpp."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.ops.calls import bind, clue_about
from fsdpkit.simulator.cuda.ops.fused import FusedKernel, can_fuse, run_fused
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal

# Assumed: how many vectors of the hidden size cuDNN keeps for each token, layer and direction.
_KEPT_VECTORS = {"lstm": 6, "gru": 5, "rnn_tanh": 2, "rnn_relu": 2}
_CUDNN_DTYPES = (torch.float16, torch.float32, torch.float64)


def _run(operator: Any, gpu: int, *args: Any, **kwargs: Any) -> Any:
    named = bind(operator, args, kwargs)
    is_lstm, input_name = operator._opname == "lstm", "data" if "data" in named else "input"
    states = named["hx"] if is_lstm else [named["hx"]]
    operands = [named[input_name], *states, *named["params"]]
    if not (torch.backends.cudnn.enabled and can_fuse(*operands)):
        return NotImplemented
    _check_devices(operands[0], {"parameter": operands[-1], "hidden": states[0]})
    if torch.is_autocast_enabled("cuda") and operands[0].dtype != torch.float64:
        # fp16 even when autocast is set to bf16. aten/src/ATen/cudnn/AutocastRNN.cpp.
        operands = [tensor.half() for tensor in operands] if operands[0].dtype in _CUDNN_DTYPES else operands
    _check_dtypes(operands, len(states))

    def compute(input: Tensor, *rest: Tensor) -> Any:
        hidden = list(rest[: len(states)]) if is_lstm else rest[0]
        return operator(*(named | {input_name: input, "hx": hidden, "params": list(rest[len(states) :])}).values())

    input, width = operands[0], states[0].shape[2] * (1 + named["bidirectional"])
    shape = (*input.shape[:-1], width)
    strides = (width, shape[0] * width, 1) if named.get("batch_first") else None  # it computes with time first
    vectors = input.shape[:-1].numel() * states[0].shape[0] * _KEPT_VECTORS[operator._opname]
    kernel = FusedKernel(
        operator,
        compute,
        [(shape, strides), *((state.shape, None) for state in states)],
        kept_bytes=vectors * states[-1].shape[2] * input.element_size() * named["train"],
        keeps_result=True,
        is_random=named["dropout"] > 0,
        refuses_backward=None if named["train"] else "cudnn RNN backward can only be called in training mode",
    )
    return run_fused(kernel, *operands)


def _check_devices(input: Tensor, others: dict[str, Tensor]) -> None:
    """aten/src/ATen/native/RNN.h, check_attributes."""
    for role, other in others.items():
        if storages.record_of(other).gpu != storages.record_of(input).gpu:
            message = (
                f"Input and {role} tensors are not at the same device, found input tensor at {input.device} "
                f"and {role} tensor at {other.device}"
            )
            clues = [clue_about("input", input, Cause.DEVICE), clue_about(role, other, Cause.DEVICE)]
            raise refusal(RuntimeError(message), Cause.DEVICE, clues)


def _check_dtypes(operands: list[Tensor], states: int) -> None:
    input = operands[0]
    for position, other in enumerate(operands):
        if other.dtype != input.dtype:
            role = "hidden" if position <= states else "parameter"
            message = f"Input and {role} tensors are not the same dtype, found {input.dtype} and {other.dtype}"
            clues = [clue_about("input", input, Cause.DTYPE), clue_about(role, other, Cause.DTYPE)]
            raise refusal(RuntimeError(message), Cause.DTYPE, clues)


PATHS = {
    operator: partial(_run, operator)
    for name in _KEPT_VECTORS
    for operator in (getattr(torch.ops.aten, name).input, getattr(torch.ops.aten, name).data)
}
