"""Record how a script gets from its batch to its loss, so that another copy of the model can do the same.

A call of a module is one entry, and so is each torch function between such calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fsdpkit.planner.search.workload import Arguments
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.simulator.inputs import loss_of

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule", "_FabricModule")


@dataclass(frozen=True, eq=False)
class Source:
    """Where an argument comes from."""

    kind: str  # "result", "batch" or "weight"
    key: Any


@dataclass(frozen=True)
class Entry:
    callee: Any  # a function, a module's path in the model, or a module outside it such as a loss
    arguments: Arguments  # with an empty tensor in the place of each tensor
    sources: tuple[Source, ...]  # of those tensors, in order
    results: tuple[int, ...]
    autocast: bool


@dataclass(frozen=True)
class LossRecording:
    entries: tuple[Entry, ...]
    loss: int | None  # None if the way to the loss was lost; the last results then stand in for it
    held: frozenset[int]  # results that the script still has variables for at the step
    on_cpu: frozenset[int]  # the positions of the batch's tensors that the script leaves there

    def __call__(self, model: nn.Module, batch: list[Tensor], as_one_pass: Any) -> tuple[Tensor | None, Any]:
        results: dict[int, Tensor] = {}
        last_use = {s.key: n for n, entry in enumerate(self.entries) for s in entry.sources if s.kind == "result"}
        finders: dict[str, Callable[[Any], Tensor]] = {
            "result": results.__getitem__,
            "batch": lambda key: batch[key].cpu() if key in self.on_cpu else batch[key],
            "weight": lambda name: getattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]),
        }

        def play(entry: Entry) -> None:
            sources = iter(entry.sources)
            args, kwargs = map_tensors(lambda _: finders[(s := next(sources)).kind](s.key), entry.arguments)
            callee = model.get_submodule(entry.callee) if isinstance(entry.callee, str) else entry.callee
            with torch.autocast(
                "cuda", torch.get_autocast_dtype("cuda"), entry.autocast and torch.is_autocast_enabled("cuda")
            ):
                results.update(zip(entry.results, _results(callee(*args, **kwargs), args), strict=False))

        def play_all() -> None:
            for number, entry in enumerate(self.entries):
                play(entry)
                done = [key for key in results if last_use.get(key, -1) <= number < len(self.entries) - 1]
                for key in set(done) - self.held - {self.loss}:
                    del results[key]

        as_one_pass(play_all)
        loss = loss_of(list(results.values())) if self.loss is None else results[self.loss]
        return loss, [results.get(key) for key in self.held]

    def arguments_of_model(self, batch: list[Tensor]) -> Arguments | None:
        entry = next((entry for entry in self.entries if entry.callee == ""), None)
        if entry is None or any(source.kind != "batch" for source in entry.sources):
            return None
        sources = iter(entry.sources)
        return map_tensors(lambda _: batch[next(sources).key], entry.arguments)


def _results(result: Any, args: Any) -> list[Tensor]:
    return list(find_tensors(args[:1] if result is None else result, objects_deep=1))  # None comes from x[i] = y


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.autocast_dtype: torch.dtype | None = None
        self.called: dict[nn.Module, None] = {}
        self._entries: list[Entry] = []
        self._keys = WeakIdKeyDictionary()
        self._alive: list[ref[Tensor]] = []
        self._depth = 0
        self._hooks = [
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._depth = 1

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._depth += type(module).__name__ not in _WRAPPERS
        if torch.is_autocast_enabled("cuda") and torch.is_grad_enabled():
            self.autocast_dtype = self.autocast_dtype or torch.get_autocast_dtype("cuda")

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any = None) -> None:
        if type(module).__name__ not in _WRAPPERS:
            self._depth -= 1
            if not self._depth and torch.is_grad_enabled() and result is not None:
                self.called[module] = None
                self._record(module, args, kwargs, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._depth and torch.is_grad_enabled():
            with torch._C.DisableTorchFunction():
                operands = find_tensors((args, kwargs), objects_deep=0)
                is_setter = getattr(func, "__name__", "") == "__setitem__"
                if any(t.requires_grad for t in operands) and (is_setter or isinstance(result, (Tensor, tuple, list))):
                    self._record(func, args, kwargs or {}, result)
        return result

    def _record(self, callee: Any, args: Any, kwargs: Any, result: Any) -> None:
        sources = []

        def note(tensor: Tensor) -> Tensor:
            known = tensor in self._keys and not isinstance(tensor, nn.Parameter)
            sources.append(Source("result", self._keys[tensor]) if known else Source("batch", tensor))
            return torch.empty(0, device="cpu")

        arguments, keys = map_tensors(note, (args, kwargs)), []
        for tensor in _results(result, args):
            self._keys[tensor] = len(self._alive)
            keys.append(len(self._alive))
            self._alive.append(ref(tensor))
        is_module = isinstance(callee, nn.Module)  # under a recipe, a module always has autocast
        self._entries.append(
            Entry(callee, arguments, tuple(sources), tuple(keys), is_module or torch.is_autocast_enabled("cuda"))
        )

    def key_of(self, tensor: Tensor) -> int | None:
        return self._keys.get(tensor)

    def cut(self, model: nn.Module, loss: int | None) -> tuple[LossRecording, list[Tensor]]:
        """The entries that the loss depends on, in terms of `model`, and the batch that they start from."""
        needed = {loss}
        kept: list[Entry] = []
        for entry in reversed(self._entries):
            if needed & set(entry.results):
                kept.insert(0, entry)
                needed |= {source.key for source in entry.sources if source.kind == "result"}
        paths = {module: path for path, module in model.named_modules()}
        # An autograd.Function between the model and the loss hides its link.
        if not any(entry.callee in paths for entry in kept if isinstance(entry.callee, nn.Module)):
            calls = [e for e in self._entries if isinstance(e.callee, nn.Module) and e.callee in paths]
            kept, loss = [e for e in calls if all(source.kind == "batch" for source in e.sources)][-1:], None
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        batch: dict[int, Tensor] = {}

        def translate(source: Source) -> Source:
            if source.kind == "result":
                return source
            if id(source.key) in names:
                return Source("weight", names[id(source.key)])
            batch.setdefault(id(source.key), source.key)
            return Source("batch", list(batch).index(id(source.key)))

        entries = tuple(
            Entry(
                paths.get(e.callee, e.callee) if isinstance(e.callee, nn.Module) else e.callee,
                e.arguments,
                tuple(map(translate, e.sources)),
                e.results,
                e.autocast,
            )
            for e in kept
        )
        tensors = list(batch.values())
        held = frozenset(key for entry in kept for key in entry.results if self._alive[key]() is not None)
        on_cpu = frozenset(i for i, t in enumerate(tensors) if not t.is_cuda and any(o.is_cuda for o in tensors))
        return LossRecording(entries, loss, held, on_cpu), [tensor.detach().cpu() for tensor in tensors]
