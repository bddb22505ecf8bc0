"""Hand a model's outputs to a script that knows of one GPU only."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.runtime.placement.transfers import TransferCache, operands, spans_devices

# An output of up to this many bytes is sent to the first GPU. A larger one is worth leaving where it is.
_SMALL_BYTES = 2**20
# A subclass would show in what these give, or be switched off for the whole of backward.
_ON_THE_PLAIN_TENSOR = ("__format__", "__repr__", "__reduce_ex__", "backward")


class StageOutput(Tensor):
    """A tensor that may be on another GPU than the script expects. Operands such as labels come to it."""

    home: torch.device  # where the script has its own tensors
    stage: torch.device

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = operands(args, kwargs)
        if any(issubclass(kind, nn.Parameter) for kind in types):
            return NotImplemented  # a StageParameter comes back as one of these
        ours = next((tensor for tensor in tensors if isinstance(tensor, StageOutput)), None)
        if name in ("grad", "backward") and any(t.is_leaf and t.requires_grad for t in tensors):
            with torch_private.subclasses_off():  # autograd needs a leaf itself, and no alias of it
                return function(*args, **kwargs)
        if ours is not None and (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
            return _collective(function, args, kwargs, ours.home)
        if name in _ON_THE_PLAIN_TENSOR:
            return function(*map_tensors(plain, args), **map_tensors(plain, kwargs))
        if name == "__deepcopy__":  # through `copy`, which keeps the alias alive while its id is in the memo
            return copy.deepcopy(plain(args[0]), args[1])
        if ours is not None and len(tensors) > 1 and not spans_devices(function):
            args, kwargs = map_tensors(plain, (args, kwargs))
            if name.endswith(("_loss", "_entropy", "_with_logits")):  # labels that the script left on the CPU
                args, kwargs = map_tensors(lambda t: t if t.is_cuda else t.to(ours.stage), (args, kwargs))
            result = TransferCache(ours.stage).call(function, args, kwargs)
        else:
            with torch_private.subclasses_off():
                result = function(*args, **kwargs)
        if getattr(getattr(function, "__self__", None), "__name__", "") in ("grad", "_base"):
            return result
        if ours is None or name == "grad":
            return map_tensors(plain, result)
        if name in ("to", "cuda") and result.device != ours.device:  # where the script says, scalar or not
            return attracting(plain(result), ours.home)
        return map_tensors(lambda made: made if any(made is t for t in tensors) else _derived(made, ours), result)


def hand_over(tensor: Tensor, home: torch.device) -> Tensor:
    if not tensor.is_cuda or tensor.device == home or isinstance(tensor, nn.Parameter):
        return tensor
    is_small = tensor.numel() * tensor.element_size() <= _SMALL_BYTES
    return tensor.to(home) if is_small else attracting(tensor, home)


def attracting(tensor: Tensor, home: torch.device) -> Tensor:
    if type(tensor) is not Tensor or not tensor.is_cuda or tensor.layout is not torch.strided:
        return tensor
    if torch_private.in_functorch():
        return tensor.to(home)
    output = tensor.as_subclass(StageOutput)
    output.home, output.stage = home, tensor.device
    return output


def attract_in_place(tensor: Tensor, home: torch.device) -> Tensor:
    if tensor.layout is torch.strided and not torch_private.in_functorch():
        vars(tensor).update(home=home, stage=tensor.device)
        torch_private.set_class(tensor, StageOutput)
    return tensor


def plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, StageOutput):
        return tensor
    with torch.enable_grad(), torch_private.subclasses_off():  # backward() may be called where gradients are off
        return tensor.as_subclass(Tensor)


@torch.no_grad()
def _collective(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], home: torch.device) -> Any:
    """On the first GPU, which the process group and the script's own buffers are on."""
    ours: list[Tensor] = [tensor for tensor in operands(args, kwargs) if isinstance(tensor, StageOutput)]
    copies = {tensor: plain(tensor).to(home) for tensor in ours}
    work = function(*map_tensors(lambda t: copies.get(t, t), args), **map_tensors(lambda t: copies.get(t, t), kwargs))
    if isinstance(work, torch.distributed.Work):
        work.wait()
    for tensor, result in copies.items():
        plain(tensor).data.copy_(result)
    return work


def _derived(tensor: Tensor, source: StageOutput) -> Tensor:
    """A loss or a count goes home, where loggers and collectives look for it."""
    tensor = plain(tensor)
    is_leaf = type(tensor) is Tensor and torch_private.view_base(tensor) is tensor and tensor.is_leaf
    if is_leaf and tensor.is_cuda and (tensor.ndim or tensor.requires_grad):
        return attract_in_place(tensor, source.home)  # an alias of it would be no leaf
    return attracting(tensor.to(source.home) if tensor.is_cuda and not tensor.ndim else tensor, source.home)
