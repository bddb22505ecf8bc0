"""The manual's examples run as they are written, and its links and quoted messages exist."""

import inspect
import pydoc
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn

import fsdpkit
from fsdpkit.cli import demo_tools
from fsdpkit.cli.main import COMMANDS, main
from fsdpkit.planner.options import markdown_table

ROOT = Path(__file__).parent.parent
# The examples of rules.md are faulty on purpose, and tests/check/test_rules.py has them.
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.name != "rules.md"]


def blocks(language):
    return {
        f"{page.stem}-{number}": code
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))
    }


PYTHON = blocks("python")
ELSEWHERE = ("check-0", "simulator-0")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.encoder = Encoder()

    def forward(self, input_ids, labels=None):
        return Output(loss=self.encoder(input_ids).square().mean())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(32))

    def forward(self, tokens):
        x = tokens.unsqueeze(-1).expand(*tokens.shape, 4).float()
        for layer in self.layers:
            x = layer(x)
        return x


class Output(dict):
    loss = property(lambda self: self["loss"])


def what_the_reader_has(name, folder):
    """The names that the examples take for granted."""
    import lightning
    import peft
    import transformers
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState
    from torch.distributed.fsdp import FullyShardedDataParallel

    AcceleratorState._reset_state(reset_partial_state=True)
    model, tokens = Model(), torch.ones(2, 3, dtype=torch.long)
    if name.startswith(("recipes-1", "saving")):
        fsdpkit.recipes.auto().apply(model)
    if name.startswith("meta"):
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
        )
        fsdpkit.export(transformers.LlamaForCausalLM(config), folder)
    optimizer, data = torch.optim.AdamW(model.parameters()), [{"input_ids": tokens[0]}] * 4
    return {
        "torch": torch,
        "fsdpkit": fsdpkit,
        "recipes": fsdpkit.recipes,
        "pl": lightning.pytorch,
        "Fabric": lightning.Fabric,
        "peft": peft,
        "AutoConfig": transformers.AutoConfig,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "FSDPStrategy": lightning.pytorch.strategies.FSDPStrategy,
        "FullyShardedDataParallelPlugin": FullyShardedDataParallelPlugin,
        # FSDP1 finds a GPU by itself, but has to be told of a CPU.
        "FullyShardedDataParallel": lambda *a, **k: FullyShardedDataParallel(*a, device_id=torch.device("cpu"), **k),
        "model": model,
        "tokens": tokens,
        "batch": {"input_ids": tokens},
        "data": data,
        "loader": torch.utils.data.DataLoader(data),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "scaler": torch.amp.GradScaler("cpu"),
        "step": 3,
        "folder": folder,
        "config": peft.LoraConfig(),
        "args": name.startswith("trans") and transformers.TrainingArguments(folder, use_cpu=True, max_steps=1),
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [name for name in PYTHON if name not in ELSEWHERE])
def test_python_example(name, tmp_path):
    with pytest.MonkeyPatch.context() as patches, patch.dict("os.environ"):
        patches.chdir(tmp_path)
        patches.setattr("torch.backends.mps.is_available", lambda: False)
        names = what_the_reader_has(name, str(tmp_path))
        exec(PYTHON[name], names)
    if not name.startswith(("fsdp1", "lightning-0")):  # those build what would apply the recipe
        assert fsdpkit.describe(names["model"]).ranks == 2


def test_the_comment_that_silences_a_finding(tmp_path):
    (script := tmp_path / "train.py").write_text(f"import torch\nx = torch.ones(2)\n{PYTHON['check-0']}")
    assert main(["check", str(script)]) == 0
    script.write_text(script.read_text().partition("#")[0])
    assert main(["check", str(script)]) == 1


def test_the_example_of_the_marker_and_the_fixture(tmp_path):
    from tests.test_programs import run

    (tmp_path / "train.py").write_text("import torch\ntorch.ones(2).cuda()")
    prelude = "import pytest, torch\ndef train_one_epoch(): assert torch.cuda.device_count() == 2\n"
    (tmp_path / "test_mine.py").write_text(prelude + PYTHON["simulator-0"])
    assert "2 passed" in run("-m", "pytest", "-q", folder=tmp_path).stdout


def test_commands_are_accepted():
    lines = [line for kind in ("sh", "console") for code in blocks(kind).values() for line in code.splitlines()]
    found = filter(None, (re.match(r"\$? ?fsdpkit (.*)", line) for line in lines))
    commands = [shlex.split(match[1], comments=True) for match in found]
    assert len(commands) > 8
    for words in commands:
        with patch.object(COMMANDS[words[0]], "run", return_value=0) as run:
            assert main(words) == 0 and run.called


def test_the_readme_shows_what_check_prints(capsys):
    demo_tools.show_check()
    shown = next(code for code in blocks("console").values() if code.startswith("$ fsdpkit check model.py"))
    assert shown.strip() in capsys.readouterr().out


def test_quoted_messages_are_in_the_source():
    source = " ".join(path.read_text() for path in ROOT.glob("fsdpkit/**/*.py"))
    quoted = re.findall(r"^\| `([^`]+)`", (ROOT / "docs/errors.md").read_text(), re.M)
    assert len(quoted) > 20 and [text for text in quoted if text not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_the_table_of_options_and_the_help_follow_from_the_declarations():
    assert (table := markdown_table(fsdpkit.recipes.Recipe)) in (ROOT / "docs/recipes.md").read_text(), table
    parameters = inspect.signature(fsdpkit.recipes.auto).parameters
    assert list(parameters) == re.findall(r"^\| `(\w+)`", table, re.M) and parameters["parallelism"].default == "auto"
    assert "unit_bytes: Blocks are merged" in pydoc.render_doc(fsdpkit.recipes.convnet)
