"""Parameters that never train, or that train apart from those they were tied to."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fsdpkit.check.dry_run import creation_sites, passes
from fsdpkit.check.dry_run.loops import progress
from fsdpkit.check.dry_run.watching import guarded, held_by, here, is_called_by_the_script, is_sharded, report
from fsdpkit.simulator.outcome import Site
from fsdpkit.simulator.process.patching import around

Holder = tuple[nn.Module, str, str]  # a layer, the name of its parameter, and that parameter's path


@dataclass
class _Watch:
    had_gradients: bool = False
    ties: list[tuple[list[Holder], tuple[Site, ...]]] = field(default_factory=list)


_watch = _Watch()


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.is_leaf and parameter.grad is not None


@guarded()
def _note_gradients(optimizer: Optimizer, *_: Any) -> None:
    """Also before the step, which may clear them. One rank's shard of an FSDP1 parameter may be empty."""
    _watch.had_gradients = _watch.had_gradients or any(
        _has_gradient(parameter) or not parameter.numel() for parameter in held_by(optimizer)
    )


@guarded()
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """After the step, since Lightning runs the forward and backward passes inside it."""
    if progress.steps > passes.STEPS_WATCHED or optimizer not in creation_sites.optimizers:
        return
    called = dict(passes.called)
    passes.called.clear()
    _note_gradients(optimizer)
    holders = {id(parameter): birth for each, birth in creation_sites.optimizers.items() for parameter in held_by(each)}
    used = {id(parameter): parameter for model in called for parameter in model.parameters()}
    _look_for_lost_ties()
    for model, layers in called.items():
        _look_for_strays(model, layers, holders)
    orphans = [parameter for key, parameter in used.items() if key not in holders and _has_gradient(parameter)]
    stale = [parameter for parameter in held_by(optimizer) if id(parameter) not in used and parameter.grad is None]
    _look_for_replacements(optimizer, orphans, stale)


def _look_for_strays(model: nn.Module, layers: set[nn.Module], holders: dict[int, creation_sites.Birth]) -> None:
    """Leaving a layer out of the optimizer may be meant. Hiding it from the model, or adding it afterwards, is not."""
    registered = {id(parameter): parameter for parameter in model.parameters()}
    built = max((holders[key].order for key in registered if key in holders), default=None)
    if built is None or any(map(is_sharded, registered.values())):  # FSDP swaps parameters for its own
        return
    for layer in (model, *layers):
        for parameter in layer.parameters(recurse=False):
            birth = creation_sites.parameters.get(parameter)
            if birth is None or not _has_gradient(parameter) or id(parameter) in holders:
                continue
            if id(parameter) not in registered:
                why = f"it is not registered in {type(model).__name__}"
            elif birth.order > built:
                why = "it was made after the optimizer"
            else:
                continue
            message = f"This {type(layer).__name__} gets gradients and never trains: {why}, and is in no optimizer."
            report("parameter-never-trains", message, (*birth.sites, *here()))


def _look_for_replacements(optimizer: Optimizer, orphans: list[nn.Parameter], stale: list[Tensor]) -> None:
    """The model's gradients go to parameters that no optimizer holds, while this one holds others that get none."""
    shapes, sites = {parameter.shape for parameter in stale}, creation_sites.sites_of(optimizer)
    if stale and any(is_sharded(each) and (each.shape in shapes or not _watch.had_gradients) for each in orphans):
        message = "This optimizer holds parameters that FSDP has replaced, so its steps do not change the model."
        report("fsdp-stale-optimizer", message, sites)
    elif not _watch.had_gradients and (progress.steps == passes.STEPS_WATCHED or (stale and orphans)):
        message = "No parameter of this optimizer has had a gradient at any step, so nothing trains."
        report("parameter-never-trains", message, sites)


def _note_ties(original: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    holders: dict[int, list[Holder]] = defaultdict(list)
    for path, layer in model.named_modules() if is_called_by_the_script() else ():
        for name, parameter in layer.named_parameters(recurse=False):
            holders[id(parameter)].append((layer, name, f"{path}.{name}".lstrip(".")))
    _watch.ties += [(tie, here()) for tie in holders.values() if len(tie) > 1]
    return original(model, *args, **kwargs)


def _look_for_lost_ties() -> None:
    while _watch.ties:
        tie, sites = _watch.ties.pop()
        weights = [getattr(layer, name, None) for layer, name, _ in tie]
        if all(isinstance(weight, nn.Parameter) for weight in weights) and len(set(map(id, weights))) > 1:
            message = f"`{tie[0][2]}` and `{tie[-1][2]}` were one tensor before this, and train as two after it."
            report("tie-lost", message, sites)


def install() -> None:
    register_optimizer_step_pre_hook(_note_gradients)
    register_optimizer_step_post_hook(_after_step)
    around(nn.Module, "to_empty")(_note_ties)
