"""What the strategies for the Trainer and for Fabric have in common."""

from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch

from fsdpkit.errors import FsdpkitError
from fsdpkit.integrations.lightning import private
from fsdpkit.plan.precision import Precision, agree
from fsdpkit.planner.preferences import Preferences
from fsdpkit.runtime.distributed.ranks import backend_for, launched_per_machine

LIGHTNING_NAMES: dict[Precision, str] = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}
PRECISIONS = {name: precision for precision, name in LIGHTNING_NAMES.items()}


def settle_precision(plugin: Any, preferences: Preferences, package: ModuleType, accelerator: object) -> Any:
    """The precision plugin that both the recipe and the user's Trainer or Fabric ask for."""
    owner = "Fabric" if is_fabric(package) else "Trainer"
    if plugin.precision not in PRECISIONS:
        instead = "16-mixed" if plugin.precision == "16-true" else "bf16-mixed"
        raise FsdpkitError(
            f"{owner}(precision={plugin.precision!r}) is not supported: a recipe keeps master weights and norms "
            f"in fp32. Did you mean {instead!r}?"
        )
    written = private.precision_argument()
    theirs: Precision | None = PRECISIONS[plugin.precision]
    if written is None and type(plugin) is package.plugins.Precision:
        theirs = None
    elif str(written) in ("16", "16-mixed") and preferences.precision:
        theirs = "fp16"  # on a CPU too
    precision = agree(preferences.precision, theirs, f"{owner}(precision={written or plugin.precision!r})")
    if precision is None or LIGHTNING_NAMES[precision] == plugin.precision:
        return plugin
    is_cpu = isinstance(accelerator, package.accelerators.CPUAccelerator)
    return package.plugins.MixedPrecision(LIGHTNING_NAMES[precision], "cpu" if is_cpu else "cuda")


class OneProcessForEachCopy:
    """Lightning starts a process for each of `parallel_devices`. A split shows it the first GPU of each copy."""

    _preferences: Preferences
    local_rank: int

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return [copy[0] for copy in self._copies] or None

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        self._copies = _share_out(devices, self._preferences) if devices else []

    @property
    def own_devices(self) -> list[torch.device]:
        return self._copies[self.local_rank]


def _share_out(devices: list[torch.device], preferences: Preferences) -> list[list[torch.device]]:
    size = 1
    if preferences.splits and (launched := launched_per_machine()):
        size = max(len(devices) // launched, 1)
    elif preferences.splits:
        size = min(preferences.gpus_per_copy or len(devices), len(devices))
    if len(devices) % size:
        raise FsdpkitError(
            f"devices={len(devices)} cannot be shared out among copies of {size} GPUs each. Use a multiple of {size}."
        )
    return [devices[start : start + size] for start in range(0, len(devices), size)]


def choose_backend(strategy: Any, preferences: Preferences) -> None:
    device = strategy.root_device
    if device.type not in ("cpu", "cuda"):
        raise FsdpkitError(f"Recipes run on CUDA or the CPU, not on {device}. Set accelerator='cpu'.")
    private.default_backend(strategy, backend_for(device, bool(preferences.cpu_offload)))


def place_to_build(empty_init: bool | None) -> AbstractContextManager[Any]:
    """Lightning would build the whole model on the GPU, where it does not fit."""
    return torch.device("meta") if empty_init else nullcontext()


def is_fabric(package: ModuleType) -> bool:
    return package.__name__.endswith("fabric")
