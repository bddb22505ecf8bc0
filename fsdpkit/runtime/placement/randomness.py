"""Give a module that is run again in backward the dropout masks of its first run.

torch.utils.checkpoint keeps the random state of the GPUs that its inputs are on. Where the checkpointed code
begins a stage, those are the wrong ones.
"""

import threading
from collections import deque
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fsdpkit.runtime import torch_private

# Forward passes that may wait for one backward, where the checkpointed code spans stages.
_MOST_WAITING = 256

_lock = threading.Lock()
_rewound: dict[torch.device, int] = {}  # in which backward


class RandomStates:
    """Those with which one module began its stage."""

    def __init__(self) -> None:
        self._by_input: WeakKeyDictionary[torch.UntypedStorage, list[torch.Tensor]] = WeakKeyDictionary()
        self._latest: deque[torch.Tensor] = deque(maxlen=_MOST_WAITING)

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomStates, ()

    def keep(self, arriving: torch.Tensor, device: torch.device) -> None:
        self._latest.append(torch.cuda.get_rng_state(device))
        states = self._by_input.setdefault(arriving.untyped_storage(), [])
        states[:] = [*states[-_MOST_WAITING:], self._latest[-1]]

    def rewind(self, arriving: torch.Tensor, device: torch.device) -> None:
        """Until backward ends, since the modules that follow on this stage go on from here."""
        # An input that was itself computed again is unknown. Backward takes the latest forward first.
        states = self._by_input.get(arriving.untyped_storage()) or self._latest
        if not states:
            return
        with _lock:
            if _rewound.get(device) != torch_private.backward_id():
                _rewound[device] = torch_private.backward_id()
                torch_private.after_backward(
                    partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
                )
        torch.cuda.set_rng_state(states.pop() if len(states) > 1 else states[0], device)
