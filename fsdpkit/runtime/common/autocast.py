"""Run a pass under the plan's autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.precision import DTYPE_NAMES, Precision, agree

DTYPES: dict[Precision, torch.dtype] = {precision: getattr(torch, name) for precision, name in DTYPE_NAMES.items()}


def default_precision(device: torch.device) -> tuple[Precision, str]:
    """The precision and its reason when nothing sets one. Never fp16, which needs the script's GradScaler."""
    if device.type != "cuda":
        return "fp32", "none was set, and this is a CPU"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16", "none was set, and the GPU has bf16"
    return (
        "fp32",
        "none was set, and the GPU lacks bf16; for speed, set precision='fp16' and use a GradScaler",
    )


def needs_autocast(precision: Precision, device: torch.device) -> bool:
    """Whether the caller has left autocast to us. Refuses a caller's autocast of another dtype."""
    if precision == "fp32":
        return False
    if not torch.is_autocast_enabled(device.type):
        return True
    dtype = torch.get_autocast_dtype(device.type)
    theirs = next((name for name in DTYPES if DTYPES[name] == dtype), None)
    agree(precision, theirs, f"torch.autocast(dtype={dtype})")
    return False


def autocast_if(needed: bool, precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype=DTYPES[precision]) if needed else nullcontext()


def refuse_other_dtype(converted: torch.Tensor) -> None:
    """`converted` is what a call such as `model.half()` makes of an fp32 tensor."""
    if converted.dtype != torch.float32:
        raise FsdpkitError(
            f"A model under a recipe keeps fp32 master weights and cannot be converted to {converted.dtype}. "
            "Set the recipe's precision= instead."
        )
