"""What `from_pretrained` needs beside a model's weights: its configs, its own code and its adapters.

Note [Side files]
`save_pretrained` wants the whole state dict at once, so an export writes the weights itself. For an ordinary
Transformers model, the few other files are then written directly. Any other class that has a `save_pretrained`, such
as PEFT's, runs its own, on a state dict that is mapped from the exported files and so takes no RAM until it is read.

The `export` command has no model, so `fsdpkit.save` keeps those files in the checkpoint. For an adapter it keeps, in
place of the weights' file, a table of the names that this file would give to the checkpoint's tensors.
"""

import copy
import inspect
import json
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.safetensors_input import WEIGHTS_FILE, weight_files

SIDE_FILES = "pretrained"  # their folder in a save
CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "config.json", "adapter_config.json", "adapter_model.safetensors"
ADAPTER_NAMES = "adapter_names.json"  # holds null for an adapter whose file is not just a choice of the model's tensors


def hugging_face_config(model: nn.Module) -> dict[str, Any] | None:
    """The content of `config.json`. A model with adapters has none: it is loaded from its base."""
    config: Any = getattr(model, "config", None)
    if not hasattr(type(model), "config_class") or not hasattr(config, "to_json_string") or _has_adapters(model):
        return None
    fields = json.loads(config.to_json_string()) | {"architectures": [type(model).__name__]}
    # `from_pretrained` casts to this dtype, and a recipe has made the weights fp32 whatever they were loaded in.
    if dtype := next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None):
        fields["torch_dtype" if "torch_dtype" in fields else "dtype"] = str(dtype).removeprefix("torch.")
    return fields


def config_text(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()


def files_to_keep(model: nn.Module, state: dict[str, Any]) -> dict[str, bytes]:
    """The side files that can be had without any weight's values, by their relative paths."""
    files = _adapter_files(model, state) if _has_adapters(model) else {}
    if not hasattr(type(model), "config_class"):
        return files
    if hasattr(generation := getattr(model, "generation_config", None), "to_json_string"):
        # Its own `save_pretrained` raises at settings that do not go together, which is no reason to lose a save.
        with suppress(TypeError, ValueError):
            files["generation_config.json"] = generation.to_json_string().encode()  # type: ignore[union-attr]
    if config := hugging_face_config(model):
        files |= _own_code(model, config)
    return files


def write_side_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def needs_own_saving(model: nn.Module) -> bool:
    """Whether only the model's own `save_pretrained` knows what it has to write."""
    if not callable(method := getattr(type(model), "save_pretrained", None)):
        return False
    try:
        inspect.signature(method).bind(model, "folder")
    except TypeError:
        return False
    is_ordinary = getattr(method, "__qualname__", "") == "PreTrainedModel.save_pretrained"
    return not is_ordinary or _has_adapters(model) or getattr(model, "hf_quantizer", None) is not None


def run_save_pretrained(model: nn.Module, state: dict[str, Any], draft: Path | None, folder: Path) -> None:
    """Add what the model's own method writes to the weights in `draft`, which is to become `folder`.

    Call it on every rank, since the method may run the model. Ranks without a `draft` save blanks, and keep nothing.
    """
    if draft:
        whole = {key: value for file in weight_files(draft) for key, value in safetensors.torch.load_file(file).items()}
    else:
        whole = {name: torch.empty(value.shape, dtype=value.dtype, device="cpu") for name, value in state.items()}
    method = type(model).save_pretrained  # type: ignore[attr-defined]
    options = (
        {"is_main_process": draft is not None} if "is_main_process" in inspect.signature(method).parameters else {}
    )
    with tempfile.TemporaryDirectory(dir=draft and draft.parent) as temporary:
        theirs = Path(temporary)
        if draft:
            carry_over_model_card(folder, theirs)
        try:
            with patch.object(model, "state_dict", lambda *_, **__: dict(whole)):
                method(model, temporary, **options)
        except Exception as error:
            raise FsdpkitError(
                f"{type(model).__name__}.save_pretrained failed with {type(error).__name__}: {error}. "
                "Fix that, or export the weights alone, to a .safetensors file."
            ) from error
        if draft:
            if any(
                theirs.glob(f"{WEIGHTS_FILE}*")
            ):  # its `from_pretrained` reads these, so they take the place of ours
                for file in draft.glob("model*.safetensors*"):
                    file.unlink()
            for entry in theirs.iterdir():
                entry.replace(draft / entry.name)


def carry_over_model_card(folder: Path, draft: Path) -> None:
    """PEFT adds to a README that it finds. In an empty draft it would write a new one, to replace the user's."""
    if (folder / "README.md").is_file():
        shutil.copy(folder / "README.md", draft)


def _has_adapters(model: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(getattr(model, "peft_config", None), dict) and _saves_adapters(model)


def _saves_adapters(model: nn.Module) -> bool:
    """A merged model may keep its `peft_config`, so Transformers' models are asked for an adapter's layer too."""
    import peft

    layer = peft.tuners.tuners_utils.BaseTunerLayer
    is_transformers = hasattr(type(model), "add_adapter") and hasattr(type(model), "config_class")
    return isinstance(model, peft.PeftModel) or (is_transformers and any(isinstance(m, layer) for m in model.modules()))


def _own_code(model: nn.Module, config: dict[str, Any]) -> dict[str, bytes]:
    """The source of a model that was loaded with `trust_remote_code`, and a config that points to it."""
    if getattr(model, "_auto_class", None) is None:
        return {}
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory() as folder:
        config = copy.deepcopy(config)
        for owner in (model, model.config):
            if getattr(owner, "_auto_class", None) is not None:
                custom_object_save(owner, folder, config=config)
        return {file.name: file.read_bytes() for file in Path(folder).glob("*.py")} | {CONFIG: config_text(config)}


def _adapter_files(model: Any, state: dict[str, Any]) -> dict[str, bytes]:
    import peft

    files = {}
    is_wrapped = isinstance(model, peft.PeftModel)
    base = model.get_base_model() if is_wrapped else model
    for adapter in model.peft_config if is_wrapped else model.active_adapters()[:1]:
        config = copy.deepcopy(model.peft_config[adapter])
        mapping = None
        if is_wrapped:  # as `PeftModel.save_pretrained` completes it
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        prefix = f"{adapter}/" if is_wrapped and adapter != "default" else ""
        names = None
        # A checkpoint is too precious to fail for the sake of a later export, which says what it lacks.
        with suppress(Exception), tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder, auto_mapping_dict=mapping if config.task_type is None else None)
            files[prefix + ADAPTER_CONFIG] = Path(folder, ADAPTER_CONFIG).read_bytes()
            if not config.is_prompt_learning:  # whose file holds the output of a network
                start = "" if is_wrapped else "base_model.model."
                names = {start + key: name for key, name in _adapter_names(model, base, adapter, state).items()}
        files[prefix + ADAPTER_NAMES] = json.dumps(names).encode()
    return files


def _adapter_names(model: Any, base: Any, adapter: str, state: dict[str, Any]) -> dict[str, str]:
    """PEFT picks and renames the adapter's tensors. Given each one's number in its place, it shows which is which."""
    import peft

    names = list(state)
    proxies = {name: torch.tensor(number, device="cpu") for number, name in enumerate(names)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        picked = peft.get_peft_model_state_dict(
            model, proxies, adapter_name=adapter, save_embedding_layers=_has_own_embeddings(base)
        )
    if any(proxy.dim() or proxy.dtype != torch.int64 for proxy in picked.values()):
        raise ValueError("the adapter's file holds tensors that are computed")
    return {key: names[int(proxy)] for key, proxy in picked.items()}


def _has_own_embeddings(base: Any) -> bool:
    """Whether they are adapted or resized. PEFT would decide the same, but would ask the Hub at every save."""
    if not hasattr(base, "get_input_embeddings"):
        return False
    if any(hasattr(layer, "base_layer") for layer in (base.get_input_embeddings(), base.get_output_embeddings())):
        return True
    with suppress(OSError, ValueError, AttributeError):
        if base.name_or_path:
            original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
            return bool(original.vocab_size != base.config.vocab_size)
    return False
