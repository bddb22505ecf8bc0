"""Two Trainers in turn, with like models and other batches: `two_trainers.py short` or `two_trainers.py long`."""

import os
import sys

import lightning.pytorch as pl
import torch
from long_sequences import Deep

from fsdpkit import recipes

depth, lengths = {"short": (1, (8, 2048)), "long": (40, (24_000, 64))}[sys.argv[1]]
for length in lengths:
    options = {"max_steps": 1, "logger": False, "enable_checkpointing": False, "precision": "bf16-mixed"}
    trainer = pl.Trainer(devices=2, strategy=recipes.auto().strategy(), **options)
    trainer.fit(model := Deep(64, depth), torch.utils.data.DataLoader(torch.randint(100, (4, length))))
    assert "FSDPKIT_CHOICE" not in os.environ
    del trainer, model
