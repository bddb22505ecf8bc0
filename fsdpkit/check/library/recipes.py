"""fsdpkit's own recipes, which make a model's devices and dtypes agree at run time."""

from fsdpkit.check.engine.run import Run, models
from fsdpkit.check.engine.tensors import ANY_GPU
from fsdpkit.check.engine.values import UNKNOWN, Call, Object, Value
from fsdpkit.check.library.conversions import choose_gpu
from fsdpkit.check.library.modules import hand_over


@models(*[f"fsdpkit.recipes.{name}" for name in ("auto", "transformer", "convnet", "Recipe")])
def _recipe(run: Run, call: Call) -> Object:
    return Object("Recipe")


@models("Recipe.apply")
def _apply(run: Run, call: Call) -> Value:
    run.distributed = True
    choose_gpu(run, ANY_GPU)
    hand_over(run, call.get(1, "model"))
    return call.get(1, "model")


@models("Recipe.strategy")
def _strategy(run: Run, call: Call) -> Object:
    return Object("recipe strategy")


@models("Recipe.accelerator")
def _accelerator(run: Run, call: Call) -> Object:
    run.distributed = True
    choose_gpu(run, ANY_GPU)
    return run.new(Object, "Accelerator", accumulation=UNKNOWN, place=run.here())


@models("fsdpkit.save", "fsdpkit.save_async", "fsdpkit.load", "fsdpkit.export", "fsdpkit.full_state_dict")
def _collective(run: Run, call: Call) -> Value:
    if any(getattr(value, "state", {}).get("managed") for value in call.values):
        run.collective(call.name)
    return UNKNOWN
