"""Ranks that should hold the same weights, and do not. Each sends digests, which the checker compares."""

import itertools
import zlib
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DistributedSampler

from fsdpkit.check.dry_run import creation_sites, passes
from fsdpkit.check.dry_run.loops import progress
from fsdpkit.check.dry_run.reports import Digest, Seen
from fsdpkit.check.dry_run.watching import guarded, held_by, here, is_sharded, outside_modules, ranks, uses_a_recipe
from fsdpkit.check.rules.averaging import EXCHANGES_BY_HAND
from fsdpkit.simulator.cuda.memory.storages import real_values
from fsdpkit.simulator.outcome import Site
from fsdpkit.simulator.process import link
from fsdpkit.simulator.process.patching import around, when_imported

_MOST_COMPARED = 32
_AVERAGES_BY_HAND = r"all_reduce\(\s*(\w+\.data\b|p\b|param)"


@dataclass
class _Watch:
    # Models whose parameters are the same on all ranks, and where each was wrapped.
    replicated: WeakKeyDictionary[nn.Module, tuple[Site, ...]] = field(default_factory=WeakKeyDictionary)
    suspect: Seen | None = None  # what would explain replicas that differ
    splits_data: bool = False
    ranks_may_drift: bool = False


_watch = _Watch()


def _send(key: object, tensor: Tensor, otherwise: Seen) -> None:
    if (values := real_values(tensor)) is not None:
        digest = zlib.crc32(values.flatten().view(torch.uint8).numpy().tobytes())
        link.tell("observation", Digest((progress.steps, key), digest, otherwise))


@guarded()
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    is_due = progress.steps <= passes.STEPS_WATCHED or progress.steps % 8 == 0
    if ranks() == 1 or _watch.ranks_may_drift or not (is_due or _watch.suspect):
        return
    rest = {id(parameter): parameter for parameter in held_by(optimizer) if not is_sharded(parameter)}
    has_shards = len(rest) < len(held_by(optimizer))
    for model, sites in _watch.replicated.items():
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        named = [(name, rest.pop(id(each))) for name, each in model.named_parameters() if id(each) in rest]
        for name, parameter in [pair for pair in named if pair[0] not in ignored][:_MOST_COMPARED]:
            _send((name, sites), parameter, _replicas_differ(name, sites))
    if not uses_a_recipe() and (has_shards or _watch.replicated or _watch.splits_data):
        _compare_unwrapped(optimizer, list(rest.values()), has_shards)
    if has_shards and not uses_a_recipe():
        _compare_statistics()


def _replicas_differ(name: str, wrapped: tuple[Site, ...]) -> Seen:
    message = f"After optimizer step {progress.steps}, the ranks hold different values of `{name}`."
    if suspect := _watch.suspect:
        return Seen(suspect.rule, f"{suspect.message} {message}", (*suspect.sites, *here()), unless=_AVERAGES_BY_HAND)
    return Seen("ranks-disagree", message, (*here(), *wrapped), unless=_AVERAGES_BY_HAND)


def _compare_unwrapped(optimizer: Optimizer, parameters: list[Tensor], has_shards: bool) -> None:
    """Where the script exchanges tensors itself, each rank may be meant to hold its own part of a model."""
    unless = f"{EXCHANGES_BY_HAND}|{_AVERAGES_BY_HAND}" + "|all_reduce" * (not (has_shards or _watch.replicated))
    # Other tensors in an optimizer, such as an adversarial input, belong to one rank's data.
    trained = (each for each in parameters if isinstance(each, nn.Parameter) and each.grad is not None)
    for index, parameter in enumerate(itertools.islice(trained, _MOST_COMPARED)):
        made = creation_sites.parameters[parameter].sites[:1] if parameter in creation_sites.parameters else ()
        message = (
            f"This optimizer trains a parameter{f', built at line {made[0].line},' if made else ''} that is under no "
            f"wrapper, and after step {progress.steps} the ranks hold different values of it."
        )
        seen = Seen("parameter-not-averaged", message, (*creation_sites.sites_of(optimizer), *made), unless=unless)
        _send((index, made, parameter.shape), parameter, seen)


def _compare_statistics() -> None:
    """DDP broadcasts buffers and FSDP does not. Many programs live with that, so it is only a note."""
    layers = (layer for model in passes.called for layer in model.modules())
    norm = next((layer for layer in layers if layer._buffers.get("running_mean") is not None), None)
    if norm is not None:
        message = (
            f"FSDP does not synchronise the running statistics of {type(norm).__name__}, so they differ between "
            "ranks, and a checkpoint keeps one rank's. SyncBatchNorm or a recipe keeps them equal."
        )
        _send("statistics", norm.get_buffer("running_mean"), Seen("ranks-disagree", message, here(), is_certain=False))


def _wrap(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    _watch.suspect = None
    if ddp.process_group.size() == ranks():
        _watch.replicated[ddp.module] = here()
    else:
        _watch.ranks_may_drift = True


def _is_replicated(layer: nn.Module) -> bool:
    return any(layer is each for model in _watch.replicated for each in model.modules())


@guarded()
def _note_bypass(module: nn.Module, _: Any) -> None:
    is_outermost = len(passes.running.modules) == 1 and torch.is_grad_enabled()
    if is_outermost and not _watch.suspect and _is_replicated(module):
        # Within the model's own methods, the cause is the call that led there.
        _watch.suspect = Seen("ddp-bypassed", "This calls the model and not its DDP wrapper.", outside_modules())


def _note_move(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    weight = next(module.parameters(recurse=False), None) if _watch.replicated else None
    before = weight is not None and weight.device
    result = original(module, *args, **kwargs)
    if weight is not None and weight.device != before and not _watch.suspect and _is_replicated(module):
        _watch.suspect = Seen("ddp-model-moved", "This move drops the hooks of DDP.", here())
    return result


def _noting(flag: str) -> Any:
    def build(original: Any, *args: Any, **kwargs: Any) -> None:
        setattr(_watch, flag, True)
        original(*args, **kwargs)

    return build


def _watch_distributed_optimizers(optim: Any) -> None:
    """These step a part of the model on each rank, or let the ranks drift on purpose."""
    for kind in (optim.ZeroRedundancyOptimizer, optim.PostLocalSGDOptimizer):
        around(kind, "__init__")(_noting("ranks_may_drift"))


def install() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_module_forward_pre_hook(_note_bypass)
    around(DistributedDataParallel, "__init__")(_wrap)
    around(nn.Module, "_apply")(_note_move)
    around(DistributedSampler, "__init__")(_noting("splits_data"))
    when_imported("torch.distributed.optim", _watch_distributed_optimizers)
    when_imported("torch.distributed.pipelining", lambda _: setattr(_watch, "ranks_may_drift", True))
    when_imported(
        "accelerate.data_loader", lambda data: around(data.BatchSamplerShard, "__init__")(_noting("splits_data"))
    )
