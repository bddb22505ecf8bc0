"""What is planned for: a model, a batch, how the loss comes from them, and the optimizer."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.common.nested import find_tensors, loose_tensors, map_tensors
from fsdpkit.simulator.inputs import loss_of

_FROM_GPU = "_fsdpkit_from_gpu"

Arguments = tuple[Sequence[Any], dict[str, Any]]
# Gets the model, a batch on the GPU and a way to call a function as one pass. Returns the loss and what stays alive.
Step = Callable[[nn.Module, Any, Callable[..., Any]], tuple[Tensor | None, Any]]


def forward_step(model: nn.Module, batch: Arguments, as_one_pass: Any) -> tuple[Tensor | None, Any]:
    return loss_of(model(*batch[0], **batch[1])), None


def cautious_step(model: nn.Module, batch: Arguments, as_one_pass: Any) -> tuple[Tensor | None, Any]:
    """For a script whose loss is not known: it may well be a cross-entropy in fp32, and the output may be kept."""
    output = model(*batch[0], **batch[1])
    if (output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)) is not None:
        return loss_of(output), output
    scores = [tensor for tensor in find_tensors(output, objects_deep=0) if tensor.requires_grad and tensor.dim()]
    return loss_of(
        [tensor.abs() if tensor.is_complex() else tensor.float().log_softmax(-1) for tensor in scores] or output
    ), output


def training_step(model: Any, batch: Any, as_one_pass: Any) -> tuple[Tensor | None, Any]:
    """A LightningModule's, without its Trainer."""
    vars(model).update(dict.fromkeys(("log", "log_dict", "print"), lambda *_, **__: None))
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    return loss_of(as_one_pass(model.training_step, batch, *[0][:takes_index])), None


def adamw(model: nn.Module) -> list[Optimizer]:
    return [torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)]


def own_optimizers(model: Any) -> list[Optimizer]:
    """A LightningModule's. AdamW stands in for other models, and where it asks its Trainer for the number of steps."""

    def optimizers_in(value: Any) -> Iterator[Optimizer]:
        if isinstance(value, Optimizer):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            for part in value.values() if isinstance(value, dict) else value:
                yield from optimizers_in(part)

    try:
        return list(optimizers_in(model.configure_optimizers())) or adamw(model)
    except (RuntimeError, AttributeError, TypeError):  # a plain model may have such a method, with arguments
        return adamw(model)


@dataclass(frozen=True)
class Workload:
    model: nn.Module  # on the CPU, and never changed
    batch: Any
    step: Step = forward_step
    optimizers: Callable[[nn.Module], list[Optimizer]] = own_optimizers
    preferences: Preferences = field(default_factory=Preferences)
    # Whether the last step's gradients are still there during forward, as under Lightning or with accumulation.
    keeps_gradients: bool = False
    # Forward's arguments in the batch, for an automatic split.
    arguments: Callable[[Any], Arguments | None] = lambda batch: batch
    remarks: tuple[str, ...] = ()
    # Whether its steps are kept from starting programs and calling servers, since the user asked for no rehearsal.
    is_muted: bool = False

    @property
    def batch_size(self) -> int | None:
        return next((len(tensor) for tensor in find_tensors(self.batch, objects_deep=0) if tensor.dim()), None)

    def batch_of(self, size: int | None) -> Any:
        """What is as long as the batch, or a multiple of it as flattened labels are, grows with it."""
        own = self.batch_size

        def resized(tensor: Tensor) -> Tensor:
            if not size or not own or not tensor.dim() or len(tensor) % own:
                return tensor
            return tensor[torch.arange(len(tensor) // own * size) % len(tensor)]

        return self.batch if size == own else map_tensors(resized, self.batch)

    def example(self, batch: Any) -> Any:
        if (arguments := self.arguments(batch)) is None:
            return None
        args, kwargs = arguments
        return (
            dict(zip(inspect.signature(self.model.forward).parameters, args, strict=False)) | kwargs
            if kwargs
            else tuple(args)
        )


def copy_to_cpu(model: nn.Module) -> nn.Module:
    """Without gradients, and without the graph of any tensor that a module has kept."""
    loose = [tensor for module in model.modules() for tensor in loose_tensors(module)]
    twins: dict[int, Any] = {}
    for tensor in (*loose, *model.parameters(), *model.buffers()):
        twin = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().to("cpu", copy=True)
        twin = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
        twins[id(tensor)] = mark_origin(twin, is_from_gpu(tensor))
    return copy.deepcopy(model, twins)


def is_from_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda or _FROM_GPU in vars(tensor)


def mark_origin(tensor: Tensor, from_gpu: bool) -> Tensor:
    if from_gpu:
        vars(tensor)[_FROM_GPU] = True
    return tensor


def return_loose_tensors_to_gpu(model: nn.Module) -> None:
    """No layout moves them, so a table that the script or a first forward made on the GPU has to start there."""

    def put_back(tensor: Tensor) -> Tensor:
        return tensor.cuda() if is_from_gpu(tensor) and id(tensor) not in registered else tensor

    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        if any(map(is_from_gpu, loose_tensors(module))):
            vars(module).update(map_tensors(put_back, vars(module)))
