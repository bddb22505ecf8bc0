"""Run one operator: apply CUDA's rules, compute on the host or from shapes, and place the results."""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.api import generators
from fsdpkit.simulator.cuda.devices import CPU, HOST, META
from fsdpkit.simulator.cuda.memory import accounting, storages
from fsdpkit.simulator.cuda.memory.storages import PLAIN, Values, record_of
from fsdpkit.simulator.cuda.ops import device_rules, dtype_rules, kernels, shapes
from fsdpkit.simulator.cuda.ops.calls import Call, map_tensors, tensors_in
from fsdpkit.simulator.hardware import MIB, format_bytes
from fsdpkit.simulator.outcome import Cause, Use
from fsdpkit.simulator.process.failures import Unmodelled, refusal
from fsdpkit.simulator.process.link import SIMULATION, note

_SHAPES_ONLY = SIMULATION.shapes_only
_NOTHING = contextlib.nullcontext()
_NO_RAM = re.compile(r"DefaultCPUAllocator.* allocate (\d+) bytes")
# A made-up infinity must not make the scaler skip its step, so these write nothing from guesses.
_SCALER = "_amp_foreach_non_finite_check_and_unscale_"


@dataclass(frozen=True)
class Operator:
    """What is the same for every call, looked up once."""

    overload: Any
    device_rule: device_rules.Rule
    dtype_rule: dtype_rules.Rule | None
    kernel: Callable[..., Any]
    written: tuple[tuple[int, str], ...]  # the positions and names of the arguments that it changes
    returns_written: bool
    returns_a_value: bool
    reads_values: bool  # zeros_like and its kind do not
    values_decide_shape: bool
    is_foreach: bool
    is_random: bool
    uses_blas: bool
    floats_matter: bool  # to the shape of the result
    runs_on_cuda: bool
    runs_on_cpu: bool  # torch's own operators are simply tried


def describe(overload: Any) -> Operator:
    name, schema = overload._opname if overload.namespace == "aten" else "", overload._schema
    stand_in = kernels.kernel_for(overload) if name else None
    written = tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write)
    is_foreach = device_rules.is_foreach(name)
    return Operator(
        overload,
        device_rules.rule_for(name),
        dtype_rules.rule_for(name),
        partial(stand_in, overload) if stand_in else overload,
        written,
        returns_written=bool(written) and all(result.alias_info for result in schema.returns),
        returns_a_value=torch.Tag.data_dependent_output in overload.tags,
        reads_values=not (name.endswith("_like") or name.startswith("new_")),
        values_decide_shape=torch.Tag.dynamic_output_shape in overload.tags and name != "index",
        is_foreach=is_foreach,
        is_random=torch.Tag.nondeterministic_seeded in overload.tags,
        uses_blas=name.removesuffix("_") in dtype_rules.MATRIX_PRODUCTS.split(),
        floats_matter=not (is_foreach or torch.Tag.pointwise in overload.tags or name.endswith("_")),
        runs_on_cuda=not name.startswith(("histogram", "_histogramdd")),
        runs_on_cpu=bool(name) or torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), "CPU"),
    )


def run(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in(args)
    if kwargs:
        tensors += tensors_in(kwargs.values())
    records = [record_of(tensor) for tensor in tensors]
    call = Call(operator.overload, args, kwargs, tensors, records)
    target, pinned = kwargs.get("device"), kwargs.get("pin_memory")
    if pinned:
        kwargs["pin_memory"] = False

    values, mixed, unusual = Values.REAL, False, False
    gpu = records[0].gpu if records else HOST
    for tensor, record in zip(tensors, records, strict=True):
        if record.gpu != gpu:
            mixed = True
        if record.values > values:
            values = record.values
        if record is PLAIN:
            unusual = unusual or tensor.is_meta or tensor.layout != torch.strided
        elif record.nbytes == 0 and operator.reads_values and tensor.numel():
            raise _freed(call, tensor)
        elif record.allocation and isinstance(tensor, nn.Parameter):
            record.allocation.use = Use.WEIGHTS

    if not operator.reads_values:
        values = Values.REAL
    if target == META or (unusual and target is None and any(tensor.is_meta for tensor in tensors)):
        return _run_on_meta(operator, call)
    if unusual:  # a sparse tensor is on no device in particular
        gpu = max(record.gpu for record in records)
    elif mixed or operator.device_rule in device_rules.ASKED_EVEN_ON_ONE_GPU:
        gpu = operator.device_rule(call)
    if target is not None:
        pinned = pinned or (gpu != HOST and kwargs.get("non_blocking"))
        gpu, kwargs["device"] = devices.gpu_of(target), CPU
    call.gpu = gpu

    if gpu != HOST:
        _enter_gpu(operator, call)
    with generators.drawing(gpu, kwargs) if operator.is_random else _NOTHING:
        result = _run_from_shapes(operator, call, values) if _SHAPES_ONLY else _run_on_host(operator, call, values)
    if pinned and gpu == HOST:
        storages.own_record(result).pinned = True
    return result


def _enter_gpu(operator: Operator, call: Call) -> None:
    if torch.cuda._is_in_bad_fork():
        torch.cuda.init()  # raises torch's own error
    if not operator.runs_on_cuda:
        message = f"Could not run '{call.operator.name()}' with arguments from the 'CUDA' backend."
        raise refusal(NotImplementedError(message), Cause.DEVICE, call.clues(Cause.DEVICE, call.tensors[:1]))
    if operator.dtype_rule:
        operator.dtype_rule(call)
    if operator.uses_blas:
        accounting.of(call.gpu).need_blas_workspace()
    elif not call.tensors and not _SHAPES_ONLY:
        # Find out that a huge new tensor does not fit before the machine's RAM is filled with it.
        size = next((value for value in call.args if isinstance(value, (list, tuple))), ())
        nbytes = math.prod(size) * (call.kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        if nbytes > 256 * MIB:
            accounting.of(call.gpu).borrow(nbytes)


def _freed(call: Call, tensor: Tensor) -> RuntimeError:
    message = (
        f"The tensor of size {list(tensor.shape)} is out of bounds for storage of size 0 (in aten::{call.name}). "
        "Its memory has been freed, as FSDP frees a gathered weight after use."
    )
    return refusal(RuntimeError(message), Cause.SCRIPT)


def _run_on_meta(operator: Operator, call: Call) -> Any:
    args, kwargs = map_tensors(storages.on_host, (call.args, call.kwargs))
    result = operator.overload(*args, **kwargs)
    return _written(operator, call)[0] if operator.returns_written and isinstance(result, Tensor) else result


def _written(operator: Operator, call: Call) -> list[Tensor]:
    args, kwargs = call.args, call.kwargs
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in operator.written])


def _as_returned(operator: Operator, written: list[Tensor]) -> Any:
    count = len(operator.overload._schema.returns)
    return None if count == 0 else written[0] if count == 1 else tuple(written)


def _place(operator: Operator, call: Call, result: Any, make: Callable[[Any, int], Tensor]) -> Any:
    """Call `make` with each part of the result and its device."""
    if isinstance(result, (Tensor, shapes.Shape)):
        return make(result, call.gpu)
    if not isinstance(result, (list, tuple)):
        return result
    if operator.is_foreach:
        gpus: Any = (record.gpu for record in call.records)
        return [make(part, gpu) for part, gpu in zip(result, gpus, strict=False)]
    on_host = device_rules.HOST_RESULTS.get(call.name, ())
    return type(result)(
        [make(part, HOST) if i in on_host else _place(operator, call, part, make) for i, part in enumerate(result)]
    )


def _recorder(operator: Operator, call: Call) -> Callable[[torch.dtype, int, Values], storages.Record]:
    if not operator.is_foreach:
        return call.record_for
    sources = iter(call.records)  # searching all operands for each result would be quadratic
    return lambda _, gpu, values: storages.Record(gpu, values, (source := next(sources)).placed, source.typed)


def _run_on_host(operator: Operator, call: Call, values: Values, host: Any = storages.on_host) -> Any:
    if not operator.runs_on_cpu and call.gpu != HOST:
        raise _cuda_only(call)
    hosts = {id(tensor): host(tensor) for tensor in call.tensors}
    args, kwargs = map_tensors(lambda tensor: hosts[id(tensor)], (call.args, call.kwargs))
    try:
        result = operator.kernel(*args, **kwargs)
    except RuntimeError as error:
        if call.gpu != HOST and str(error).startswith("Could not run"):
            raise _cuda_only(call) from None
        if no_ram := _NO_RAM.search(str(error)):
            if call.gpu != HOST:
                accounting.of(call.gpu).borrow(int(no_ram[1]))
            message = f"This machine has no RAM for a tensor of {format_bytes(int(no_ram[1]))}. Try --shapes-only."
            raise Unmodelled(message) from None
        if call.gpu == HOST or not call.tensors or not kernels.lacks_a_half_kernel(error, call.tensors):
            raise
        result = kernels.in_fp32(operator.overload, *args, **kwargs)

    if operator.written:
        written = _written(operator, call)
        for tensor in written:
            if (twin := hosts[id(tensor)]) is not tensor and twin.shape != tensor.shape:
                storages.follow_resize(tensor, twin)
        if values:
            shapes.mark_written(written, values)
        if operator.returns_written:
            return _as_returned(operator, written)
    record_for = _recorder(operator, call)

    def adopt(part: Tensor, gpu: int) -> Tensor:
        if part.layout != torch.strided or part.is_nested or part.is_quantized:
            return _without_a_device(call, part, gpu)
        if _SHAPES_ONLY and "empty" in call.name:
            part.zero_()  # a copy from a hollow tensor will leave it as it is
        elif values and not part.dim() and part.is_floating_point():
            part.nan_to_num_(0.5, 0.5, 0.5)  # made-up operands must not make a loss that the script rejects
        return storages.adopt(part, record_for(part.dtype, gpu, values))

    return _place(operator, call, result, adopt)


def _cuda_only(call: Call) -> Unmodelled:
    return Unmodelled(f"{call.operator.name()} has a kernel for CUDA alone, which the simulator cannot run.")


def _without_a_device(call: Call, tensor: Tensor, gpu: int) -> Tensor:
    if gpu != HOST:
        if accounting.in_backward():
            raise Unmodelled("Sparse gradients cannot be simulated. Use sparse=False for the rehearsal.")
        note("A sparse, nested or quantized tensor stays on the CPU: its device and its memory are not modelled")
    return tensor


def _run_from_shapes(operator: Operator, call: Call, values: Values) -> Any:
    shapes.guesses.operators += 1
    hollow = values is Values.HOLLOW
    if operator.returns_a_value:
        if values:
            shapes.note_guess("a value", is_count=not call.tensors[0].is_floating_point())
        return shapes.guessed_scalar(call) if hollow else _run_on_host(operator, call, values)
    if values and call.name == _SCALER:
        return None
    if hollow and operator.is_foreach and operator.written:
        return shapes.mark_written(_written(operator, call), values)
    if values and operator.values_decide_shape:
        shapes.note_guess(f"the size of what {call.name} returns")
    needs_values = operator.values_decide_shape or call.name in shapes.CHOOSERS
    if hollow and needs_values and not operator.written and shapes.can_make_up(call):
        return _run_on_host(operator, call, Values.GUESSED, shapes.stand_in)

    if not hollow and operator.runs_on_cpu:
        sources = call.tensors if operator.reads_values else []
        try:
            grows = not operator.written and shapes.would_grow(sources, _result_shapes(operator, call))
        except Exception:  # whatever the meta kernel cannot do, the real one decides
            grows = False
        if not grows:
            try:
                return _run_on_host(operator, call, values)
            except (RuntimeError, IndexError) as error:
                if not (values or isinstance(error, Unmodelled)):  # errors about made-up values are not the script's
                    raise
    return _build(operator, call)


def _result_shapes(operator: Operator, call: Call) -> Any:
    return shapes.result_shapes(call, operator.kernel, operator.floats_matter)


def _build(operator: Operator, call: Call) -> Any:
    try:
        if call.name == "nonzero":
            with shapes.selecting_everything():
                result = _result_shapes(operator, call)
        else:
            result = _result_shapes(operator, call)
    except RuntimeError as error:
        if call.operator.namespace == "aten" and not isinstance(error, NotImplementedError):
            raise
        if operator.runs_on_cpu and shapes.can_make_up(call):
            return _run_on_host(operator, call, Values.GUESSED, shapes.stand_in)
        raise Unmodelled(f"--shapes-only cannot tell what {call.operator.name()} returns without values.") from error

    if operator.written:
        written = _written(operator, call)
        if operator.returns_written:
            for tensor, shape in zip(written, shapes.shapes_in(result), strict=False):
                if tensor.shape != shape.size:
                    _resize(tensor, shape)
        shapes.mark_written(written, Values.HOLLOW)
        if operator.returns_written:
            return _as_returned(operator, written)
    record_for, truth = _recorder(operator, call), shapes.guessed_truth(call)
    return _place(
        operator, call, result, lambda part, gpu: shapes.build(part, record_for(part.dtype, gpu, Values.HOLLOW), truth)
    )


def _resize(tensor: Any, shape: shapes.Shape) -> None:
    earlier = record_of(tensor)
    tensor.set_(shapes.build(shape, storages.Record(earlier.gpu, Values.HOLLOW, earlier.placed, earlier.typed)))
