"""A workload from `model.py:Net`, `model.py:build`, or a Hugging Face name or folder."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.planner.search.workload import Workload, copy_to_cpu
from fsdpkit.runtime.common.nested import as_arguments
from fsdpkit.simulator.inputs import Input, build_model, check_inputs, make_inputs

_DEFAULT_TOKENS = 2048


def is_script(target: str) -> bool:
    return target.endswith(".py")


def load(target: str, inputs: Sequence[Input]) -> Workload:
    path, _, name = target.partition(".py:")
    model: Any = _from_file(Path(f"{path}.py"), name) if name else _from_config(target)
    remarks: tuple[str, ...] = ()
    if inputs:
        batch: Any = make_inputs(inputs, "cpu")
    elif (example := getattr(model, "example_input_array", None)) is not None:
        batch = as_arguments(example)
    elif getattr(model, "main_input_name", None) == "input_ids":
        length = min(_DEFAULT_TOKENS, getattr(model.config, "max_position_embeddings", 512))
        names = ["input_ids", *["labels"] * (model.get_output_embeddings() is not None)]
        batch = make_inputs([Input(name, "int64", (1, length)) for name in names], "cpu")
        remarks = ("No --input was given, so the batch is one text.",)
    else:
        raise FsdpkitError(
            f"Activations depend on the batch. Give {type(model).__name__} one, as in --input 'float32[8,3,224,224]'."
        )
    check_inputs(model, *batch)
    return Workload(copy_to_cpu(model).train(), batch, remarks=remarks)


def _from_file(path: Path, name: str) -> Any:
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv[:] = [str(path)]
    spec = importlib.util.spec_from_file_location(path.stem, path.absolute())
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return build_model(name, vars(module))


def _from_config(source: str) -> nn.Module:
    if importlib.util.find_spec("transformers") is None:
        raise FsdpkitError(f"{source} is no Python file, and a Hugging Face name needs `pip install transformers`.")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(os.path.expanduser(source), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise FsdpkitError(
            f"{source} is not FILE.py, FILE.py:CLASS, or a Hugging Face name or folder whose config can be read: "
            f"{str(error).partition(chr(10))[0]}"
        ) from None
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)(config)
    kinds = (transformers.AutoModelForPreTraining, transformers.AutoModelForCausalLM, transformers.AutoModel)
    return next(kind for kind in kinds if type(config) in kind._model_mapping or kind is kinds[-1]).from_config(config)
