"""Models that cannot be sharded or split, refused before anything is changed."""

from contextlib import suppress

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.common.aliases import find_storage_ties
from fsdpkit.runtime.parallel_model import find_parallel

_WRAPPERS = {
    DistributedDataParallel: "DistributedDataParallel",
    DataParallel: "DataParallel",
    FullyShardedDataParallel: "FullyShardedDataParallel",
    FSDPModule: "fully_shard",
}


def refuse_wrapped(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise FsdpkitError(f"A recipe applies to a torch.nn.Module, not to {model!r:.80}. Build the model first.")
    if find_parallel(model):
        raise FsdpkitError(
            f"A recipe has already been applied to {type(model).__name__} or to a part of it. Apply one recipe, "
            "once, to the whole model; recipe.strategy() and recipe.accelerator() do so themselves."
        )
    for path, module in model.named_modules():
        for wrapper, name in _WRAPPERS.items():
            if isinstance(module, wrapper):
                raise FsdpkitError(
                    f"{_subject(path)} is already wrapped by {name}. Give the recipe the plain model: "
                    f"it takes the place of {name}."
                )


def refuse_unshardable(model: nn.Module) -> None:
    refuse_unplaceable(model)
    refuse_sparse_gradients(model)


def refuse_sparse_gradients(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise FsdpkitError(
                f"{_subject(path)} has sparse gradients, which the ranks cannot average. Build it with sparse=False."
            )


def refuse_unplaceable(model: nn.Module) -> None:
    refuse_wrapped(model)
    if torch.get_default_device().type == "meta":
        raise FsdpkitError("New tensors still go to the meta device. Apply the recipe after that `with` block.")
    for path, module in model.named_modules():
        if problem := _module_problem(module):
            raise FsdpkitError(f"{_subject(path)} {problem}")
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if problem := _tensor_problem(tensor):
            raise FsdpkitError(f"`{path}` {problem}")
    find_storage_ties(model)
    if next(model.parameters(), None) is None:
        raise FsdpkitError("The model has no parameters. If its layers are in a list, use an nn.ModuleList.")


def _subject(path: str) -> str:
    return f"`{path}`" if path else "The model"


def _module_problem(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
        return "is TorchScript, whose weights cannot be spread. Use the module before torch.jit.script or trace."
    if len(set(getattr(module, "hf_device_map", {}).values())) > 1:
        return "is already spread over devices by device_map=. Load it without that."
    for name, source in (vars(module).get("all_tied_weights_keys") or {}).items():  # Hugging Face's record of its ties
        with suppress(AttributeError):
            if (weight := module.get_parameter(name)).is_meta and weight is not module.get_parameter(source):
                return f"has lost the tie of `{name}` to `{source}`, as under init_empty_weights(). Call tie_weights()."
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor) and value.is_meta and value.grad_fn is None:
            return f"keeps `{name}` on the meta device, where it has no values. Create it with device='cpu'."
    return None


def _tensor_problem(tensor: torch.Tensor) -> str | None:
    if is_lazy(tensor):
        return "has no shape yet, being in a lazy module. Run one batch through the model first."
    if isinstance(tensor, DTensor):
        return "is already distributed. Give the recipe the plain model."
    if isinstance(tensor, nn.Parameter) and type(tensor.data) is not torch.Tensor:
        return f"is a {type(tensor).__name__}, and only plain tensors can be spread. Load it without quantisation."
    return None
