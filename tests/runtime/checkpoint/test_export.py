"""An export holds what `save_pretrained` would write, and never has the whole model in RAM."""

import copy
import importlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from fsdpkit.cli.main import main
from fsdpkit.runtime.distributed.ranks import on_first_rank
from tests.models import CASES
from tests.parity import TIGHT, assert_same_weights, pair

TOKENS = torch.arange(3, 9).view(1, -1)


def both_exports(model, folder, *options, **keywords):
    fsdpkit.export(model, folder / "live", **keywords)
    fsdpkit.save(folder / "run", model)
    own = folder / f"command{dist.get_rank() if dist.is_initialized() else 0}"
    assert main(["export", str(folder / "run"), str(own), *options]) == 0
    return folder / "live", own


def files_of(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.ranks(2)
def test_shards_with_an_index_and_the_generation_config(tmp_path):
    plain, model = pair(CASES["gpt2"].build)
    model.generation_config.eos_token_id, model.generation_config.temperature = [1, 2], 0.5  # without do_sample
    model.config.dtype = torch.bfloat16  # as when it was loaded so
    for folder in both_exports(model, tmp_path, "--max-shard-size=20KB", max_shard_size=20_000):
        shards = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
        assert len(shards) > 3 and all(re.fullmatch(r"model-\d{5}-of-\d{5}.safetensors", name) for name in shards)
        assert files_of(folder) == shards | {"model.safetensors.index.json", "config.json", "generation_config.json"}
        loaded = type(plain).from_pretrained(folder)
        assert (loaded.generation_config.eos_token_id, loaded.generation_config.temperature) == ([1, 2], 0.5)
        assert_same_weights(plain, loaded, tolerance=0)


def test_an_export_replaces_earlier_weights_in_any_number_of_files_and_nothing_else(tmp_path):
    mine = {"README.md", "model-00009-of-00009.safetensors", "pytorch_model.bin"}
    for name in mine:
        (tmp_path / name).write_text("mine")
    for size, count in (("1GB", 1), (100, 5), (1100, 3), ("1 GiB", 1)):
        fsdpkit.export(model := nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), tmp_path, max_shard_size=size)
        assert mine < files_of(tmp_path) and len(files_of(tmp_path) - mine) == count
        fsdpkit.load(tmp_path, other := nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))
        assert_same_weights(model, other, tolerance=0)
    assert files_of(tmp_path) - mine == {"model.safetensors"}
    with pytest.raises(FsdpkitError, match="such as '5GB'"):
        fsdpkit.export(model, tmp_path, max_shard_size="large")


def test_tensors_of_every_shape_and_dtype(tmp_path):
    model = nn.Module()
    dtypes = (torch.bool, torch.bfloat16, torch.float64, torch.int8, torch.float8_e4m3fn, torch.int64)
    values = [torch.arange(3).to(dtype) for dtype in dtypes]
    values += [torch.tensor(2.0), torch.ones(0, 3), torch.rand(3, 5).T, torch.zeros(3, dtype=torch.uint8)]
    for index, value in enumerate(values):
        model.register_buffer(f"värde{index}", value)
    fsdpkit.export(model, tmp_path / "a.safetensors")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "a.safetensors"), model.state_dict(), atol=0, rtol=0
    )
    model.register_buffer("unfit", torch.ones(1, dtype=torch.complex128))
    with pytest.raises(FsdpkitError, match="holds no torch.complex128"):
        fsdpkit.export(model, tmp_path / "a.safetensors")


def peak_growth(action):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    action()
    return peak() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("by_command", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_export_holds_half_of_the_model(by_command, tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(100)))
    half = 50 * 4 * 2**20
    recipes.auto().apply(model)
    if by_command:
        fsdpkit.save(tmp_path / "run", model)
        assert peak_growth(lambda: main(["export", str(tmp_path / "run"), str(tmp_path / "folder")])) < half
    else:
        assert peak_growth(lambda: fsdpkit.export(model, tmp_path / "folder")) < half
    assert (tmp_path / "folder/model.safetensors").stat().st_size > 2 * half


def with_adapters(kind, base):
    import peft

    def lora(*targets, **options):
        return peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)

    if kind == "prompt":
        return peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    if kind == "transformers":
        base.add_adapter(lora("q_proj"))
        return base
    if kind == "resized":
        base.resize_token_embeddings(base.config.vocab_size + 2, mean_resizing=False)
        return peft.get_peft_model(base, lora("q_proj"))
    model = peft.get_peft_model(base, lora("q_proj", modules_to_save=["lm_head"]))
    model.add_adapter("second", lora("v_proj", use_dora=True))
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["two", "resized", "transformers", "prompt"])
def test_adapters_are_written_as_save_pretrained_writes_them(kind, tmp_path):
    base = CASES["llama"].build()
    on_first_rank(lambda: base.save_pretrained(tmp_path / "base"))
    torch.manual_seed(0)
    plain = with_adapters(kind, type(base).from_pretrained(tmp_path / "base"))
    model = recipes.auto(precision="fp32", **TIGHT).apply(copy.deepcopy(plain))
    on_first_rank(lambda: plain.save_pretrained(tmp_path / "theirs"))
    if kind == "prompt":
        fsdpkit.export(model, tmp_path / "live"), fsdpkit.save(tmp_path / "run", model)
        assert main(["export", str(tmp_path / "run"), str(tmp_path / "refused")]) == 2
    for folder in [tmp_path / "live"] if kind == "prompt" else both_exports(model, tmp_path):
        for name in files_of(tmp_path / "theirs") - {"README.md"}:
            ours, theirs = folder / name, tmp_path / "theirs" / name
            if name.endswith(".json"):
                assert json.loads(ours.read_text()) == json.loads(theirs.read_text()), name
            else:
                torch.testing.assert_close(*map(safetensors.torch.load_file, (ours, theirs)), atol=0, rtol=0)
        plain.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        if kind == "transformers":
            assert torch.equal(type(base).from_pretrained(folder)(TOKENS).logits, plain(TOKENS).logits)
    for unfit, folder in ((model, "base"), (base, "live")):
        with pytest.raises(FsdpkitError, match="Export to another folder"):
            fsdpkit.export(unfit, tmp_path / folder)


OWN_CODE = """
import torch, transformers

class TinyConfig(transformers.PretrainedConfig):
    model_type = "tiny"

class Tiny(transformers.PreTrainedModel):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
"""


def test_a_models_own_code_goes_with_it(tmp_path, monkeypatch):
    (tmp_path / "modeling_tiny.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    code = importlib.import_module("modeling_tiny")
    code.Tiny.register_for_auto_class(), code.TinyConfig.register_for_auto_class()
    folders = both_exports(model := code.Tiny(code.TinyConfig()), tmp_path)
    model.save_pretrained(tmp_path / "theirs")
    for folder in folders:
        assert files_of(folder) == files_of(tmp_path / "theirs") >= {"modeling_tiny.py"}
        assert json.loads((folder / "config.json").read_text()) == json.loads(
            (tmp_path / "theirs/config.json").read_text()
        )


def test_another_librarys_save_pretrained_is_run(tmp_path):
    from huggingface_hub import PyTorchModelHubMixin

    class Net(nn.Module, PyTorchModelHubMixin):
        def __init__(self, width: int = 1):
            super().__init__()
            self.layer = nn.Linear(width, width)

    fsdpkit.export(model := Net(width=3), tmp_path / "net")
    assert_same_weights(model, Net.from_pretrained(tmp_path / "net"), tolerance=0)
    assert os.listdir(tmp_path) == ["net"]


@pytest.mark.ranks(2)
def test_a_file_that_is_replaced_before_a_meta_model_reads_it_is_refused(tmp_path):
    fsdpkit.export(nn.Linear(2, 2), file := tmp_path / "a.safetensors")
    fsdpkit.load(file, model := nn.Linear(2, 2, device="meta"))
    fsdpkit.export(nn.Linear(2, 2), file)
    with pytest.raises(FsdpkitError, match="was replaced before all its weights were read"):
        recipes.auto().apply(model)
