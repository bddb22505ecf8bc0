"""Which operands CUDA lets lie on different devices, and where the operator then runs.

A rule is asked only when a call's tensors are not all on one device. Paths are those of torch's source tree.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from fsdpkit.simulator.cuda.devices import HOST, face
from fsdpkit.simulator.cuda.memory.storages import record_of
from fsdpkit.simulator.cuda.ops.calls import Call, tensors_in
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal

Rule = Callable[[Call], int]


def _gpu(tensor: Tensor) -> int:
    return record_of(tensor).gpu


def _refuse(call: Call, message: str, *offenders: Tensor) -> RuntimeError:
    return refusal(RuntimeError(message), Cause.DEVICE, call.clues(Cause.DEVICE, offenders))


def _one_device(call: Call, tensors: Sequence[Tensor]) -> int:
    first = tensors[0]
    for other in tensors:
        if _gpu(other) != _gpu(first):
            message = (
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{face(_gpu(first))} and {face(_gpu(other))}! (in aten::{call.name})"
            )
            raise _refuse(call, message, first, other)
    return _gpu(first)


def _with_scalars(call: Call, tensors: Sequence[Tensor]) -> int:
    written = [tensors[0]] if call.name.endswith("_") else tensors_in([call.kwargs.get("out")])
    counted = [t for t in tensors if t.dim() or _gpu(t) != HOST or any(t is output for output in written)]
    return _one_device(call, counted or tensors)


def scalars_may_stay(call: Call) -> int:
    """A 0-dim CPU tensor may be read, never written. aten/src/ATen/TensorIterator.cpp, compute_types."""
    return _with_scalars(call, call.tensors)


def strict(call: Call) -> int:
    """No exception for scalars: native_functions.yaml leaves `device_check` on for these."""
    return _one_device(call, call.tensors)


def copy(call: Call) -> int:
    """Copies cross devices. aten/src/ATen/native/cuda/Copy.cu."""
    return _gpu(call.tensors[0])


def index(call: Call) -> int:
    """Indices may be on the CPU. aten/src/ATen/native/TensorAdvancedIndexingUtils.h and TensorAdvancedIndexing.cpp."""
    indexed = call.args[0]
    for indices in tensors_in(call.args[1]):
        if _gpu(indices) not in (HOST, _gpu(indexed)):
            message = (
                f"indices should be either on cpu or on the same device as the indexed tensor ({face(_gpu(indexed))})"
            )
            raise _refuse(call, message, indexed, indices)
    return _with_scalars(call, [indexed, *tensors_in(call.args[2:])])


def index_put(call: Call) -> int:
    """Also takes a 0-dim value from any device. aten/src/ATen/native/TensorAdvancedIndexing.cpp, _index_put_impl_."""
    if call.args[2].dim():
        return index(call)
    return index(Call(call.operator, call.args[:2], call.kwargs, call.tensors, call.records))


def each_position(call: Call) -> int:
    """Lists on several devices fall back to a call for each position. aten/src/ATen/native/ForeachUtils.h."""
    lists = [value for value in call.args if isinstance(value, (list, tuple)) and tensors_in(value[:1])]
    if "fused" in call.name:
        lists = lists[:-1]  # the step counts may be on the CPU
    shared = [value for value in call.args[:2] if isinstance(value, Tensor)]
    for operands in zip(*lists, strict=False):
        _with_scalars(call, [*operands, *shared])
    return _gpu(call.tensors[0])


def host_lengths(call: Call) -> int:
    """aten/src/ATen/native/PackedSequence.cpp, checkLongTensor."""
    lengths = call.args[1]
    if _gpu(lengths) != HOST:
        message = f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {face(_gpu(lengths))} Long tensor"
        raise _refuse(call, message, lengths)
    return _gpu(call.args[0])


def convolution(call: Call) -> int:
    """Words a CPU operand as a type. aten/src/ATen/native/Convolution.cpp, check_input_same_type_as_parameters."""
    input, weight = call.args[:2]
    if (_gpu(input) == HOST) != (_gpu(weight) == HOST):
        message = f"Input type ({input.type()}) and weight type ({weight.type()}) should be the same"
        raise _refuse(call, f"{message}: expected all tensors to be on the same device", input, weight)
    return strict(call)


_RULES: dict[Rule, str] = {
    strict: "mm addmm bmm baddbmm addbmm mv addmv dot vdot embedding index_select gather scatter scatter_add "
    "nll_loss_forward nll_loss2d_forward native_layer_norm native_group_norm native_batch_norm cat equal "
    "clamp clamp_min clamp_max logaddexp searchsorted bucketize index_add index_copy",
    copy: "copy _foreach_copy split_with_sizes_copy is_same_size is_set_to _ctc_loss",
    index: "index _unsafe_index",
    index_put: "index_put _index_put_impl _unsafe_index_put",
    convolution: "convolution _convolution",
    host_lengths: "_pack_padded_sequence",
}
_BY_NAME = {name: rule for rule, names in _RULES.items() for name in names.split()}
ASKED_EVEN_ON_ONE_GPU = (host_lengths,)
# The positions of results that are on the CPU wherever the operator runs.
HOST_RESULTS = {"_pack_padded_sequence": (1,)}


def is_foreach(name: str) -> bool:
    return name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"))


def rule_for(name: str) -> Rule:
    """An operator that is not listed gets the benefit of the doubt about scalars."""
    return _BY_NAME.get(name.removesuffix("_")) or (each_position if is_foreach(name) else scalars_may_stay)
