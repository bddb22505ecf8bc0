"""Every private part of torch that fsdpkit uses. tests/runtime/test_private_hooks.py fails when one changes."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch._functorch import pyfunctorch
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize
from torch.utils import _foreach_utils

from fsdpkit.errors import FsdpkitError

T = TypeVar("T", bound=torch.Tensor)
F = TypeVar("F", bound=Callable[..., Any])

NOT_IN_BACKWARD = -1
# Calling a module runs this method, which then looks up `forward`.
CALL_METHOD = "_call_impl"
# Module.to(), .cuda(), .half() and their kin all go through this method.
CONVERSION_METHOD = "_apply"
# What torch.compile(module) calls the module inside its wrapper.
COMPILED_CHILD = "_orig_mod"

# Inside this context, no tensor subclass is asked about torch's functions.
subclasses_off = torch._C.DisableTorchFunctionSubclass
subclasses_are_on = torch._C._is_torch_function_enabled
# The stock `.data` and `.grad`, for classes that have their own.
STOCK_DATA: Any = vars(torch._C.TensorBase)["data"]
STOCK_GRAD: Any = vars(torch._C.TensorBase)["grad"]


def backward_id() -> int:
    """Which backward() this thread is in. Reentrant checkpointing nests one in another."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != NOT_IN_BACKWARD


def backward_keeps_graph() -> bool:
    """Whether the running backward() was given retain_graph=True."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward() ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches(node: Any) -> bool:
    """False for a weight that `backward(inputs=...)` leaves out. Raises under `autograd.grad`."""
    return torch._C._will_engine_execute_node(node)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one kernel where the tensors share a GPU."""
    torch._foreach_copy_(targets, sources)


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The live dicts of `register_hook` and of `register_post_accumulate_grad_hook`, each None until it is used."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict in which `module.weight` is looked up."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def mark_as_fsdp(module: nn.Module) -> None:
    """Transformers reads this flag to keep the ranks in step, in `generate()` and when it drops layers."""
    module._is_fsdp_managed_module = True  # type: ignore[assignment]


class _NoDdp:
    def __iter__(self) -> NoReturn:
        raise FsdpkitError(
            "A sharded model cannot be wrapped in DistributedDataParallel, as a stock Accelerator, Trainer or Fabric "
            "does. Give the plain model to recipe.accelerator(), recipe.trainer() or recipe.strategy() instead."
        )


def refuse_ddp(module: nn.Module) -> None:
    """DDP would broadcast rank 0's shares over the others'. It reads this attribute before it does anything."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = _NoDdp()


def fsdp1_mixed_precision(keep_in_fp32: tuple[Any, ...], **dtypes: Any) -> MixedPrecision:
    """FSDP1 gives each module of these classes an fp32 unit, and casts on the way in and out."""
    return MixedPrecision(_module_classes_to_ignore=keep_in_fp32, **dtypes)


def share_of(tensor: DTensor) -> torch.Tensor:
    """As `to_local()` outside autograd, at a fraction of its cost."""
    return tensor._local_tensor


def spec_of(tensor: DTensor) -> Any:
    """A DTensor's mesh, placements, shape and dtype."""
    return tensor._spec


def dtensor_over(local: torch.Tensor, spec: Any) -> DTensor:
    """As `DTensor.from_local()` outside autograd, at a fraction of its cost."""
    return DTensor(local, spec, requires_grad=False)  # type: ignore[call-arg]


def wrapper_tensor(kind: type[T], shape: torch.Size, like: torch.Tensor) -> T:
    """A tensor with no storage, whose operators go to `kind.__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)  # type: ignore


def set_class(tensor: torch.Tensor, kind: type) -> None:
    """As `tensor.__class__ = kind`, which a sharded tensor answers for itself."""
    vars(object)["__class__"].__set__(tensor, kind)


def exchange_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swap all that torch knows of two tensors. Unlike `swap_tensors`, it accepts ones that others refer to."""
    torch._C._swap_tensor_impl(first, second)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true, as torch does for a subclass of Tensor."""
    vars(tensor)["_is_param"] = True


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors share its storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1  # less the storage's Python object


def foreach_types() -> list[list[type]]:
    """The lists of the exact types for which optimizers and clipping choose their fast implementations."""
    return [import_module("torch.optim.optimizer")._foreach_supported_types, _foreach_utils._foreach_supported_types]  # type: ignore[list-item]


def changes_arguments(function: Any) -> bool:
    """Whether it is an operator under `torch.ops` that writes to a tensor that it is given."""
    schemas = function._schemas.values() if isinstance(function, torch._ops.OpOverloadPacket) else [function._schema]
    return any(schema.is_mutable for schema in schemas)


def operator_name(function: Any) -> str | None:
    """Such as "aten::add", for an operator under `torch.ops`."""
    if isinstance(function, torch._ops.OpOverload):
        return function._schema.name
    return function._qualified_op_name if isinstance(function, torch._ops.OpOverloadPacket) else None


def in_custom_function() -> bool:
    """Inside the forward of a `torch.autograd.Function`, which turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_functorch() -> bool:
    """Inside `vmap`, `torch.func.grad` or their kin."""
    return torch._C._are_functorch_transforms_active()


def outside_functorch() -> AbstractContextManager[Any]:
    return pyfunctorch.temporarily_clear_interpreter_stack() if in_functorch() else nullcontext()


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Those of a wrapper, such as the codes and scales of 8-bit optimizer state. None for any other tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def new_packed_state(optimizer: Any, weight: torch.Tensor, moment: str) -> torch.Tensor | None:
    """Room for a moment as torchao's low-bit optimizers keep it, or None for any other optimizer."""
    return optimizer._new_buffer(weight, moment == "exp_avg") if compiles_its_step(optimizer) else None


def compiles_its_step(optimizer: Any) -> bool:
    """torchao's low-bit optimizers do, as one graph."""
    return hasattr(optimizer, "_new_buffer") and hasattr(optimizer, "_subclass_zeros")


def innermost_function_mode() -> object:
    """The TorchFunctionMode that was entered last. It is the only one that can be left."""
    return torch.overrides._get_current_function_mode()


def shapes_without_values() -> Any:
    """A mode in which new tensors take no memory, and autocast still works, as it does not on the meta device."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def is_functorchs(tensor: torch.Tensor) -> bool:
    """A wrapper made by `vmap` or its kin, which has the type Tensor and no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def clear_gradient_hooks(tensor: torch.Tensor) -> None:
    """Leaves the dicts that held them as they are."""
    tensor._backward_hooks = OrderedDict()


def around_backward_of(context: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """For one call of a custom Function. Autograd runs its backward through the `apply` of its context."""
    reference = weakref.ref(context)
    context.apply = lambda *gradients: wrapper(lambda: type(reference()).apply(reference(), *gradients))  # type: ignore


def can_recompute() -> bool:
    """Not under `torch.func`, forward-mode gradients or `parametrize.cached()`, which are over when backward comes."""
    return not (in_functorch() or torch.autograd.forward_ad._current_level >= 0 or parametrize._cache_enabled)


def module_being_called() -> Any:
    """For what stands in for CALL_METHOD on an instance, and so is not told whose call it serves."""
    return sys._getframe(2).f_locals.get("self")


def never_traced(function: F) -> F:
    """As `torch.compiler.disable`, which costs microseconds at each call even where nothing is being compiled."""
    disabled, is_compiler_on = torch.compiler.disable(function), torch._C._dynamo.eval_frame.get_eval_frame_callback

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_compiler_on():
            return disabled(*args)
        return function(*args)

    return call  # type: ignore[return-value]


def calling_code() -> CodeType:
    """That which called our caller. A frame that a function keeps of itself would keep all tensors on the stack."""
    return sys._getframe(2).f_code
