"""Whether an optimizer is updating weights right now. `common/optimizers.py` keeps this up to date."""

from dataclasses import dataclass

from torch.optim import Optimizer


@dataclass
class Step:
    # The outermost, since one optimizer may step others. None while it runs a closure, which is the script's code.
    optimizer: Optimizer | None = None
    # Whether it compiles its update as one graph, for which it needs stock DTensors.
    is_compiled: bool = False

    def forget(self) -> None:
        """A model begins a pass, so any step is over, though one that raised has not said so."""
        self.optimizer, self.is_compiled = None, False


STEP = Step()
