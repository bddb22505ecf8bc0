"""Collectives, computed from what the supervisor hands round, with NCCL's refusals.

Each is one exchange, in which a rank has a piece, or none, for every rank. The supervisor first sees to it that all
ranks are in the same collective. A rank that has no process is taken to send what its stand-in sent.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch._prims_common import is_non_overlapping_and_dense_or_false

from fsdpkit.simulator.collective_matcher import Piece, Wait
from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.cuda.distributed import groups
from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.memory.storages import Values, record_of
from fsdpkit.simulator.cuda.ops import shapes
from fsdpkit.simulator.cuda.ops.calls import bind, clue_about, tensors_in
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import Unmodelled, refusal
from fsdpkit.simulator.process.link import SIMULATION
from fsdpkit.simulator.process.sites import user_stack

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _pack(tensor: Tensor) -> Piece:
    values = record_of(tensor).values
    if values is Values.HOLLOW:
        return Piece(None, tensor.numel(), int(values))
    flat = storages.on_host(tensor).detach().resolve_conj().reshape(-1).contiguous()
    return Piece(
        torch._C.TensorBase.numpy(flat.view(torch.uint8)).tobytes() if len(flat) else b"", len(flat), int(values)
    )


def _unpack(piece: Piece, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(piece.data), dtype=dtype) if piece.data else torch.empty(0, dtype=dtype)


def _deliver(target: Tensor, pieces: Sequence[Piece], combine: Callable[[list[Tensor]], Tensor] = torch.cat) -> None:
    values = Values(max(piece.doubt for piece in pieces))
    if Values.HOLLOW in (values, record_of(target).values):
        shapes.mark_written([target], Values.HOLLOW)
        return
    unpacked = {id(piece): _unpack(piece, target.dtype) for piece in {id(p): p for p in pieces}.values()}
    whole = combine([unpacked[id(piece)] for piece in pieces])
    if whole.numel() != target.numel():
        message = f"The ranks sent {whole.numel()} elements to a tensor of {target.numel()}, so the job would hang."
        raise refusal(RuntimeError(message), Cause.COLLECTIVE)
    storages.on_host(target).detach().copy_(whole.view(target.shape))
    shapes.mark_written([target], values)


@dataclass(frozen=True)
class Group:
    name: str
    ranks: tuple[int, ...]
    running: tuple[int, ...]  # the positions of the ranks that have a process
    own: int
    is_nccl: bool
    takes_cpu_tensors: bool

    def exchange(
        self, what: str, tensor: Tensor | None, pieces: Sequence[Piece | None], pooled: bool = False
    ) -> list[Any]:
        """Hand `pieces[i]` to the i-th rank, and return what each has for us. `pooled` pieces go into one tensor."""
        gpu = HOST if tensor is None or not self.is_nccl else record_of(tensor).gpu
        received = [pieces[self.own]] * len(self.running)
        if len(self.running) > 1:
            wait = Wait(what, user_stack(), None if gpu == HOST else devices.cluster_number(gpu))
            members = tuple(self.ranks[position] for position in self.running)
            message = self.name, members, wait, [pieces[i] for i in self.running]
            if pooled and (own := received[0]) and own.data is None:  # one hollow piece makes the whole hollow
                groups.tell("announce", *message)
            else:
                received = groups.ask("exchange", *message)
        by_position = dict(zip(self.running, received, strict=True))
        return [by_position.get(position, received[-1]) for position in range(len(self.ranks))]

    def share(self, what: str, tensor: Tensor, pooled: bool = False) -> list[Piece]:
        return self.exchange(what, tensor, [_pack(tensor)] * len(self.ranks), pooled)

    def deal(self, what: str, parts: Any, pooled: bool = False) -> list[Piece]:
        pieces: list[Piece | None] = [None] * len(self.ranks)
        for position in self.running:
            pieces[position] = _pack(parts[position])
        return self.exchange(what, parts[0], pieces, pooled)


@cache
def _group(group: dist.ProcessGroup) -> Group:
    ranks = tuple(dist.get_process_group_ranks(group))
    running = tuple(position for position, rank in enumerate(ranks) if SIMULATION.runs(rank))
    return Group(group.group_name, ranks, running, group.rank(), groups.is_nccl(group), groups.takes_cpu_tensors(group))


def _of(tensor: Tensor) -> str:
    return f"{tensor.numel():,} {str(tensor.dtype).removeprefix('torch.')}"


def _reducer(group: Group, boxed: Any) -> tuple[str, Callable[[list[Tensor]], Tensor]]:
    name = dist.ReduceOp.RedOpType(boxed.op()).name
    if name not in _REDUCTIONS:
        raise Unmodelled(f"ReduceOp.{name} is not modelled: torch does not show its factor.")
    if group.is_nccl and name.startswith("B") and not group.takes_cpu_tensors:
        raise refusal(ValueError(f"Cannot use ReduceOp.{name} with NCCL"), Cause.COLLECTIVE)

    def combine(parts: list[Tensor]) -> Tensor:
        if parts[0].is_floating_point():
            widened = {id(part): part.to(torch.promote_types(part.dtype, torch.float32)) for part in parts[:64]}
            parts = [widened.get(id(part), part) for part in parts]
        total = reduce(_REDUCTIONS[name], parts)
        return total / len(parts) if name == "AVG" else total

    return name.lower(), combine


def _all_reduce(group: Group, tensors: list[Tensor], reduce_op: Any, **_: Any) -> None:
    name, combine = _reducer(group, reduce_op)
    for tensor in tensors:
        _deliver(tensor, group.share(f"all_reduce ({name}) of {_of(tensor)}", tensor, pooled=True), combine)


def _reduce(group: Group, tensors: list[Tensor], reduce_op: Any, root_rank: int, **_: Any) -> None:
    name, combine = _reducer(group, reduce_op)
    pieces = group.share(f"reduce ({name}) of {_of(tensors[0])} to rank {group.ranks[root_rank]}", tensors[0])
    if group.own == root_rank:
        _deliver(tensors[0], pieces, combine)


def _broadcast(group: Group, tensors: list[Tensor], root_rank: int, **_: Any) -> None:
    piece = _pack(tensors[0]) if group.own == root_rank else None
    what = f"broadcast of {_of(tensors[0])} from rank {group.ranks[root_rank]}"
    _receive_from(group, root_rank, tensors[0], group.exchange(what, tensors[0], [piece] * len(group.ranks)))


def _receive_from(group: Group, root: int, target: Tensor, pieces: list[Piece]) -> None:
    if root not in group.running:
        _guess_what_comes(target)
    else:
        _deliver(target, [pieces[root]])


def _guess_what_comes(target: Tensor) -> None:
    shapes.note_guess("what a rank without a process sends")
    shapes.mark_written([target], Values.GUESSED)


def _all_gather_flat(group: Group, output: Tensor, input: Tensor) -> None:
    _check_sizes(group, output, input)
    _deliver(output, group.share(f"all_gather of {_of(input)}", input, pooled=True))


def _all_gather(group: Group, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], **_: Any) -> None:
    for outputs, input in zip(output_tensors, input_tensors, strict=True):
        even = len({output.numel() for output in outputs}) == 1
        _deliver_each(outputs, group.share(f"all_gather of {_of(input) if even else 'uneven parts'}", input))


def _deliver_each(outputs: Sequence[Tensor], pieces: Sequence[Piece]) -> None:
    for output, piece in zip(outputs, pieces, strict=True):
        _deliver(output, [piece])


def _gather(group: Group, output_tensors: Any, input_tensors: list[Tensor], root_rank: int, **_: Any) -> None:
    pieces = group.share(f"gather of {_of(input_tensors[0])} to rank {group.ranks[root_rank]}", input_tensors[0])
    if group.own == root_rank:
        _deliver_each(output_tensors[0], pieces)


def _scatter(group: Group, output_tensors: list[Tensor], input_tensors: Any, root_rank: int, **_: Any) -> None:
    output = output_tensors[0]
    what = f"scatter of {_of(output)} from rank {group.ranks[root_rank]}"
    if group.own == root_rank:
        pieces = group.deal(what, input_tensors[0])
    else:
        pieces = group.exchange(what, output, [None] * len(group.ranks))
    _receive_from(group, root_rank, output, pieces)


def _reduce_scatter(group: Group, output: Tensor, parts: Tensor | Sequence[Tensor], reduce_op: Any) -> None:
    name, combine = _reducer(group, reduce_op)
    total = parts.numel() if isinstance(parts, Tensor) else sum(part.numel() for part in parts)
    what = f"reduce_scatter ({name}) of {total:,} {_of(output).split()[1]}"
    _deliver(output, group.deal(what, parts, pooled=True), combine)


def _reduce_scatter_flat(group: Group, output: Tensor, input: Tensor, reduce_op: Any) -> None:
    _check_sizes(group, input, output)
    _reduce_scatter(group, output, input.view(len(group.ranks), output.numel()), reduce_op)


def _all_to_all(group: Group, output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor], **_: Any) -> None:
    pieces = group.deal("all_to_all", input_tensors)
    for position, (output, piece) in enumerate(zip(output_tensors, pieces, strict=True)):
        if position in group.running or piece.numel == output.numel():
            _deliver(output, [piece])
        else:
            _guess_what_comes(output)


def _all_to_all_flat(group: Group, output: Tensor, input: Tensor, **sizes: Any) -> None:
    def parts(tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        return tensor.split(lengths or [len(tensor) // len(group.ranks)] * len(group.ranks))

    _all_to_all(group, parts(output, sizes["output_split_sizes"]), parts(input, sizes["input_split_sizes"]))


def _check_sizes(group: Group, whole: Tensor, part: Tensor) -> None:
    if whole.dtype != part.dtype:
        raise refusal(TypeError("output tensor must have the same type as input tensor"), Cause.DTYPE)
    if whole.numel() != part.numel() * len(group.ranks):
        message = f"A tensor of {whole.numel()} elements is not {len(group.ranks)} (world_size) times {part.numel()}"
        raise refusal(ValueError(message), Cause.COLLECTIVE)


def _barrier(group: Group, **_: Any) -> None:
    group.exchange("barrier", None, [None] * len(group.ranks))


def _each(function: Callable[..., None], outputs: str, inputs: str, *extras: str) -> Callable[..., None]:
    """Adapt a function of one output and one input to an operator that has those, or lists of them."""

    def run_each(group: Group, **named: Any) -> None:
        pairs = [(named[outputs], named[inputs])]
        for output, input in pairs if isinstance(named[outputs], Tensor) else zip(*pairs[0], strict=True):
            function(group, output, input, *(named[extra] for extra in extras))

    return run_each


_COLLECTIVES: dict[str, Callable[..., None]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "_allgather_base_": _each(_all_gather_flat, "output_tensor", "input_tensor"),
    "allgather_into_tensor_coalesced_": _each(_all_gather_flat, "outputs", "inputs"),
    "gather_": _gather,
    "scatter_": _scatter,
    "reduce_scatter_": _each(_reduce_scatter, "output_tensors", "input_tensors", "reduce_op"),
    "_reduce_scatter_base_": _each(_reduce_scatter_flat, "output_tensor", "input_tensor", "reduce_op"),
    "reduce_scatter_tensor_coalesced_": _each(_reduce_scatter_flat, "outputs", "inputs", "reduce_op"),
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_flat,
    "barrier": _barrier,
    "monitored_barrier_": _barrier,
}


class _Transfer(dist.Work):
    """A send or a receive. As with NCCL, neither ends before the other side has begun."""

    _tickets = itertools.count()
    pending: set["_Transfer"] = set()  # noqa: RUF012  (C++ does not keep the Python side alive)

    def __init__(self, group: Group, tensors: list[Tensor], tag: int, **peer: int) -> None:
        super().__init__()
        self._sends, self._tensor, self._ticket = "dst" in peer, tensors[0], next(self._tickets)
        other = peer["dst" if self._sends else "src"]
        self._what = f"{'send to' if self._sends else 'recv from'} rank {group.ranks[other]}"
        if other in group.running:
            route = (group.name, *((group.own, other) if self._sends else (other, group.own)), tag)
            groups.tell("post", self._ticket, route, self._sends, _pack(self._tensor) if self._sends else None)
            self.pending.add(self)
        elif not self._sends:
            _guess_what_comes(self._tensor)

    def wait(self, timeout: Any = None) -> bool:
        if self in self.pending:
            piece = groups.ask("collect", self._ticket, Wait(self._what, user_stack()))
            if not self._sends:
                with storages.unobserved(), torch._C._AutoDispatchBelowADInplaceOrView():
                    _deliver(self._tensor, [piece])
            self.pending.remove(self)
        return True

    is_completed = wait


def _check_tensors(group: Group, name: str, tensors: list[Tensor]) -> None:
    """torch/csrc/distributed/c10d/ProcessGroup.hpp, getBackend; ProcessGroupNCCL.cpp, check_gpu_single_tensor."""
    for tensor in tensors:
        if record_of(tensor).gpu == HOST:
            if not group.takes_cpu_tensors:
                error = RuntimeError("No backend type associated with device type cpu")
                raise refusal(error, Cause.DEVICE, [clue_about(f"the tensor of {name}", tensor, Cause.DEVICE)])
        elif group.is_nccl and tensor is tensors[-1] and not is_non_overlapping_and_dense_or_false(tensor):
            raise refusal(ValueError("Tensors must be contiguous"), Cause.COLLECTIVE)


def run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, named = operator._opname, bind(operator, args, kwargs)
    if name not in (*_COLLECTIVES, "send", "recv_"):
        raise Unmodelled(f"The collective {name.strip('_')} is not modelled.")
    group = _group(dist.ProcessGroup.unbox(named.pop("process_group")))  # type: ignore[attr-defined]
    if "barrier" not in name:
        _check_tensors(group, name.strip("_"), tensors_in(args))
    if name in _COLLECTIVES:
        _COLLECTIVES[name](group, **named)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(tensors_in(args[:1]))
        work = _create_work_from_future(future)
    else:
        work = _Transfer(group, **named)
    returns = len(operator._schema.returns)
    return None if returns == 0 else work.boxed() if returns == 1 else (args[0], work.boxed())
