"""The demo's other two parts: a fault that `check` finds, and a plan for the demo's model made large."""

import sys

from fsdpkit.check.analysis import check_source
from fsdpkit.check.source import Source
from fsdpkit.cli import plan_text
from fsdpkit.cli.check_output import as_text
from fsdpkit.demo import demo_model
from fsdpkit.planner.interface import make_plan

_SPLIT_BY_HAND = """\
import torch
from transformers import BertConfig, BertForMaskedLM

model = BertForMaskedLM(BertConfig(vocab_size=1_000_000))
model.bert.embeddings.to("cuda:1")  # the huge table gets a GPU to itself
model.bert.encoder.to("cuda:0")
model.cls.to("cuda:0")

vectors = model.bert.embeddings(torch.ones(8, 128, dtype=torch.long, device="cuda:1"))
scores = model.cls(model.bert.encoder(vectors.to("cuda:0"))[0])
"""
_LARGE_MODEL, _GPUS, _BATCH = "NextCharacter(width=3072, depth=16)", "4x16GiB", "int64[8,1024]"


def show_check() -> None:
    numbered = (f"{number:3}  {line}".rstrip() for number, line in enumerate(_SPLIT_BY_HAND.splitlines(), 1))
    print("\nA model that was split by hand:\n", *numbered, "\n$ fsdpkit check model.py", sep="\n")
    print(as_text(check_source(Source("model.py", _SPLIT_BY_HAND))))


def show_plan() -> None:
    print(f"$ fsdpkit plan 'demo_model.py:{_LARGE_MODEL}' --gpus {_GPUS} --input '{_BATCH}'", flush=True)
    print("Trying layouts on virtual GPUs...", file=sys.stderr)
    advice = make_plan(f"{demo_model.__file__}:{_LARGE_MODEL}", _GPUS, _BATCH, allow_real_writes=True)  # our own code
    plan_text.show(advice)
