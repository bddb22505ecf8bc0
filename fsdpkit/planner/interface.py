"""`fsdpkit plan`, from Python."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.estimate import Advice
from fsdpkit.planner.search.request import Request, ask, cluster_of, own_search_path, request_about
from fsdpkit.simulator.inputs import make_inputs, parse_input


def make_plan(
    target: Any,
    gpus: str | int,
    inputs: str | Sequence[str] = (),
    arguments: Sequence[str] = (),
    *,
    allow_real_writes: bool = False,
    **options: Any,
) -> Advice:
    """Say whether a model fits `gpus`, and in which layout. It needs no GPU, and leaves the model as it is.

    `target` is a model, or what `fsdpkit plan` takes. A model needs `inputs` or `example=`. `options` are a recipe's.
    `allow_real_writes` lets it run where the operating system cannot keep the target from changing files.
    """
    inputs = [inputs] if isinstance(inputs, str) else inputs
    if not hasattr(target, "parameters"):
        return ask(
            request_about(str(target), str(gpus), inputs, arguments, options), allow_real_writes=allow_real_writes
        )
    from fsdpkit.planner.preferences import Preferences
    from fsdpkit.planner.search import serialization
    from fsdpkit.planner.search.workload import Workload
    from fsdpkit.runtime.common.nested import as_arguments

    preferences = Preferences(**options)
    example = getattr(target, "example_input_array", None) if preferences.example is None else preferences.example
    if example is None and not inputs:
        raise FsdpkitError("Activations depend on the batch. Give example=, or inputs such as 'float32[8,3,224,224]'.")
    batch = make_inputs(map(parse_input, inputs), "cpu") if inputs else as_arguments(example)
    workload = Workload(target, batch, preferences=replace(preferences, example=None))
    request = Request(cluster_of(str(gpus)), shipped=serialization.pack(workload), search_path=own_search_path())
    return ask(request, allow_real_writes=allow_real_writes)
