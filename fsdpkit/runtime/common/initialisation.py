"""Give values to tensors on the meta device, a few at a time, by running the model's own initialisers.

An initialiser may write to any weight below its module. So while it runs, the wanted tensors are real
and all others are on the meta device, where writing costs nothing and harms nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.deferred_reads import awaits_read
from fsdpkit.structure.building_code import BuildingCode, read_building_code
from fsdpkit.structure.initialisers import (
    adapter_initialiser,
    initialises_in_constructor,
    is_hugging_face,
    own_initialisers,
    per_module_initialiser,
)
from fsdpkit.structure.paths import lineage, parent_of, summarise
from fsdpkit.structure.weights import Slot, find_slots

_REMEDY = (
    "Initialise it in a reset_parameters() method of its module or of one above, or create it with device='cpu', "
    "or call fsdpkit.load(path, model) before the recipe is applied."
)


class Initialiser:
    """Make one before the model is changed. Ask for values inside `working()`, and replace tensors through `put`."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._slots = find_slots(model)
        empty = [tensor for tensor in self._slots if tensor.is_meta]
        self._twins = {tensor: empty_like(tensor, "meta") for tensor in self._slots} if empty else {}
        if not empty:
            self._slots = {}  # which would keep the whole model in memory while it is sharded
        self._to_read = {t for t in empty if any(awaits_read(s.module, s.attribute) for s in self._slots[t])}
        self.to_initialise = [self._slots[tensor][0].name for tensor in empty if tensor not in self._to_read]
        self.to_read = len(self._to_read)
        self._set_aside: dict[tuple[nn.Module, str], torch.Tensor] = {}
        self._code = read_building_code(model) if self.to_initialise else BuildingCode(None, frozenset())

    @property
    def reasons(self) -> list[str]:
        """Where the values came from, for the log."""
        reasons = []
        if self.to_read:
            reasons.append(f"Read {self.to_read:,} tensors shard by shard.")
        if self.to_initialise:
            reasons.append(f"Initialised from the meta device: {summarise(self.to_initialise)}.")
        return reasons

    @contextmanager
    def working(self) -> Iterator[None]:
        """The model holds twins on the meta device meanwhile. Swapping them in for each unit would be quadratic."""
        if self.to_initialise:
            for slots in self._slots.values():
                self._set_aside |= {(slot.module, slot.attribute): slot.get() for slot in slots}
            self._put_twins(self._slots)
        try:
            yield
        finally:
            while self._set_aside:
                (module, attribute), tensor = self._set_aside.popitem()
                setattr(module, attribute, tensor)

    def put(self, slot: Slot, tensor: torch.Tensor) -> None:
        if self._set_aside:
            self._set_aside[slot.module, slot.attribute] = tensor
        else:
            slot.put(tensor)

    def will_be_read(self, tensor: torch.Tensor) -> bool:
        return tensor in self._to_read

    def values(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Each tensor itself if it has values, bare memory if they will be read, and else new values."""
        tensors = list(tensors)
        wanted = [tensor for tensor in tensors if tensor.is_meta and tensor not in self._to_read]
        made = self._initialise(wanted) if wanted else {}
        made |= {tensor: empty_like(tensor, self._device) for tensor in tensors if tensor in self._to_read}
        return [made.get(tensor, tensor).detach() for tensor in tensors]

    def give_buffers_values(self) -> None:
        buffers = [tensor for tensor in self._slots if tensor.is_meta and not isinstance(tensor, nn.Parameter)]
        with self.working():
            for buffer, value in zip(buffers, self.values(buffers), strict=True):
                for slot in self._slots[buffer]:
                    self.put(slot, value)

    @torch.no_grad()
    def _initialise(self, wanted: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
        blanks = {tensor: _blank(tensor, self._device) for tensor in wanted}
        writes = {tensor: torch_private.write_count(blank) for tensor, blank in blanks.items()}
        paths = {path for tensor in wanted for slot in self._slots[tensor] for path in lineage(slot.path)}
        involved = {self._model.get_submodule(path) for path in paths}
        # A tied weight is drawn by the module that made it. Transformers ties only after it has drawn everything.
        tied: list[tuple[Slot, torch.Tensor]] = []
        for tensor in wanted if not any(map(is_hugging_face, involved)) else ():
            self._put_maker_first(tensor)
            tied += [(slot, blanks[tensor]) for slot in self._slots[tensor][1:]]
        with self._device:
            for tensor, blank in blanks.items():
                self._slots[tensor][0].put(blank)
            try:
                _run_initialisers(self._model, involved, tied, set())
                by_adapter = {t for t in wanted if adapter_initialiser(self._model, self._slots[t][0].name)()}
            except RuntimeError as error:
                self._refuse(wanted[0], f"an initialiser of its unit failed: {error}")
            made = {tensor: self._slots[tensor][0].get() for tensor in wanted}
        self._put_twins(wanted)
        for tensor, value in made.items():
            written = torch_private.write_count(value) - writes[tensor] if value is blanks[tensor] else None
            if value.is_meta or value.shape != tensor.shape or _is_blank(value, written):
                self._refuse(tensor, "no initialiser gives it values")
            if isinstance(tensor, nn.Parameter) and tensor not in by_adapter:
                self._refuse_lost_writes(tensor, written)
        return {tensor: value.to(self._device, tensor.dtype) for tensor, value in made.items()}

    def _put_maker_first(self, tensor: torch.Tensor) -> None:
        slots = self._slots[tensor]
        makers = [slot for slot in slots if slot.path.rpartition(".")[2] not in self._code.given_a_tie] or [*slots]
        above = (self._model.get_submodule(path) for path in lineage(parent_of(slots[0].path)))
        if len({type(slot.module) for slot in makers}) > 1 and not any(map(per_module_initialiser, above)):
            self._refuse(tensor, f"is tied to `{slots[1].name}`, but nothing says which of the two layers made it")
        slots.sort(key=lambda slot: slot is not makers[0])

    def _refuse_lost_writes(self, weight: torch.Tensor, written: int | None) -> None:
        """What a constructor wrote on the meta device is gone, and a layer's default would quietly take its place."""
        if written is not None and torch_private.write_count(weight) > written:
            self._refuse(weight, "what a constructor or load_state_dict() wrote to it there is lost")
        for path in lineage(parent_of(self._slots[weight][0].name)):
            if initialises_in_constructor(module := self._model.get_submodule(path)):
                self._refuse(weight, f"{type(module).__name__}.__init__ sets weights, which has no effect there")
        if self._code.unseen_writer is not None:
            raise FsdpkitError(
                f"`{self._slots[weight][0].name}` is on the meta device, and {self._code.unseen_writer}() sets "
                f"weights, which has no effect there. Call that after the recipe. Or else: {_REMEDY}"
            )

    def _refuse(self, tensor: torch.Tensor, cause: str) -> NoReturn:
        raise FsdpkitError(f"`{self._slots[tensor][0].name}` is on the meta device, and {cause}. {_REMEDY}")

    def _put_twins(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            for slot in self._slots[tensor]:
                slot.put(self._twins[tensor])


def empty_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A plain tensor of the whole shape, and a parameter if `tensor` is one."""
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _run_initialisers(
    module: nn.Module, involved: set[nn.Module], tied: list[tuple[Slot, torch.Tensor]], claimed: set[nn.Module]
) -> list[nn.Module]:
    """Children first, as constructors finish. Returns the involved modules from here down, in that order."""
    children = [child for child in module.children() if child in involved]
    below = [part for child in children for part in _run_initialisers(child, involved, tied, claimed)] + [module]
    for initialise in own_initialisers(module):
        initialise()
    for slot, blank in tied:
        if slot.module is module:
            slot.put(blank)
    if initialise_each := per_module_initialiser(module):
        for part in below:
            if not (is_hugging_face(module) and part in claimed):  # the innermost model initialises its own
                initialise_each(part)
        if is_hugging_face(module):
            claimed.update(below)
    return below


def _blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Marked, so that an element that no initialiser writes is noticed."""
    return empty_like(like, device).fill_(torch.nan if like.is_floating_point() or like.is_complex() else 0)


def _is_blank(value: torch.Tensor, written: int | None) -> bool:
    if value.is_floating_point() or value.is_complex():
        return bool(value.isnan().any())
    return written == 0
