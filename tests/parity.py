"""Compare a sharded model, weight by weight, with the plain one in a single process."""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdpkit import recipes
from fsdpkit.runtime.common.autocast import DTYPES
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.runtime.distributed.ranks import default_device
from fsdpkit.runtime.fsdp.shards import gather_whole

# Every block and layer is a unit, released as soon as it can be: what a huge model goes through.
TIGHT = {"unit_bytes": 0, "idle_bytes": 0}
LAYOUTS = {"default": {}, "tight": TIGHT, "checkpointed": TIGHT | {"activation_checkpointing": True}}


def whole(tensor):
    return gather_whole(tensor) if isinstance(tensor, DTensor) else tensor


def pair(build, precision="fp32", **options):
    """The plain model, and a sharded copy."""
    torch.manual_seed(0)
    plain = build()
    sharded = recipes.auto(precision=precision, **options).apply(copy.deepcopy(plain))
    return plain.to(default_device()), sharded


def batches(draw, step=0):
    """One batch for each rank."""
    torch.manual_seed(100 + step)
    return [map_tensors(lambda t: t.to(default_device()), draw()) for _ in range(dist.get_world_size())]


def autocast(precision):
    return torch.autocast(default_device().type, DTYPES[precision], enabled=precision != "fp32")


def backward_both(plain, sharded, case, precision="fp32", step=0):
    every = batches(case.batch, step)
    # Scaling the losses instead would round differently in fp16.
    _scale_gradients(plain, len(every))
    for batch in every:
        with autocast(precision):
            loss = case.loss(plain, batch)
        loss.backward()
    _scale_gradients(plain, 1 / len(every))
    # The recipe brings its own autocast. On CUDA the loss needs the caller's too, to round as above.
    with autocast(precision if default_device().type == "cuda" else "fp32"):
        loss = case.loss(sharded, every[dist.get_rank()])
    loss.backward()


def _scale_gradients(model, factor):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad *= factor


def assert_same_gradients(plain, sharded, precision="fp32"):
    """Within 1e-5 in fp32. In 16 bits, within rounding of the largest gradient's size."""
    expected = dict(plain.named_parameters())
    assert list(expected) == [name for name, _ in sharded.named_parameters()]
    largest = max(p.grad.abs().max().item() for p in expected.values() if p.grad is not None)
    assert largest > 0
    for name, parameter in sharded.named_parameters():
        assert isinstance(parameter, DTensor), name
        assert (parameter.grad is None) == (expected[name].grad is None), name
        if parameter.grad is not None:
            assert parameter.grad.dtype == parameter.dtype, name
            error = (whole(parameter.grad) - expected[name].grad).abs().max().item()
            rounding = 0.03 * expected[name].grad.abs().max().item() + 1e-4 * largest
            assert error <= (1e-5 if precision == "fp32" else rounding), f"{name} is off by {error}"


def assert_same_weights(plain, sharded, tolerance=1e-5):
    for (name, expected), actual in zip(plain.named_parameters(), sharded.parameters(), strict=True):
        torch.testing.assert_close(whole(actual), whole(expected), atol=tolerance, rtol=0, msg=lambda m, n=name: n + m)


def assert_trains_alike(plain, sharded, case, precision="fp32", steps=2):
    """More than one step, because the second reuses buffers and prefetches."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1) for model in (plain, sharded)]
    for step in range(steps):
        backward_both(plain, sharded, case, precision, step)
        assert_same_gradients(plain, sharded, precision)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if precision == "fp32":
            assert_same_weights(plain, sharded)
        else:  # so that rounding does not compound
            plain.load_state_dict({name: whole(value) for name, value in sharded.state_dict().items()})


def assert_same_on_all_ranks(tensor):
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, tensor.contiguous())
    assert all(torch.equal(copies[0], other) for other in copies)


class SeenOps(TorchDispatchMode):
    """Records the name and tensor arguments' dtypes of each op that reaches a kernel."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.calls.append((op.name(), [arg.dtype for arg in args if isinstance(arg, torch.Tensor)]))
        return op(*args, **(kwargs or {}))


_COLLECTIVES = {
    "all_gather_into_tensor": "allgather",
    "all_gather_single": "allgather",  # its name in newer versions
    "all_to_all_single": "reduce_scatter",  # how two CPU ranks do one
    "all_reduce": "allreduce",
}


@contextmanager
def counted_collectives():
    """Yields a Counter of the calls. The profiler would run its callbacks on gloo's threads, which outlive it."""
    counts = Counter()

    def counting(kind, collective):
        def call(*args, **kwargs):
            counts[kind] += 1
            return collective(*args, **kwargs)

        return call

    with ExitStack() as patches:
        for name, kind in _COLLECTIVES.items():
            if hasattr(dist, name):
                patches.enter_context(patch.object(dist, name, counting(kind, getattr(dist, name))))
        yield counts
