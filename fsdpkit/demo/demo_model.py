"""The demo's model and text. The model knows nothing of fsdpkit, and is awkward for stock FSDP."""

import re
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT = 48
ALPHABET = 128


def python_reference() -> torch.Tensor:
    """The prose behind Python's help(), by the Python Software Foundation, as ASCII codes."""
    prose = re.sub(r"[\s*=+|-]+", " ", " ".join(topics.values()))
    return torch.frombuffer(bytearray(prose, "ascii", "ignore"), dtype=torch.uint8).long()


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class NextCharacter(nn.Module):
    """A BatchNorm stem, and [attention, feed_forward] pairs that are unpacked and never called."""

    def __init__(self, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Embedding(ALPHABET, width)
        self.stem = nn.Sequential(
            nn.ConstantPad1d((3, 0), 0),
            nn.Conv1d(width, width, 4, bias=False),
            nn.BatchNorm1d(width),
            nn.GELU(),
        )
        self.layers: Any = nn.ModuleList(
            nn.ModuleList([Attention(width, 4), _feed_forward(width)]) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, ALPHABET)

    def forward(self, characters: torch.Tensor) -> torch.Tensor:
        x = self.stem(self.embed(characters).transpose(1, 2)).transpose(1, 2)
        for attention, feed_forward in self.layers:
            x = attention(x) + x
            x = feed_forward(x) + x
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, characters: torch.Tensor, length: int) -> torch.Tensor:
        for _ in range(length):
            odds = (self(characters[:, -CONTEXT:])[:, -1].float() / 0.5).softmax(-1)
            characters = torch.cat([characters, torch.multinomial(odds, 1)], dim=1)
        return characters


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
