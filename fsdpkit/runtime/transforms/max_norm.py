"""`nn.Embedding(max_norm=...)` shortens the rows that it looks up. In training, every rank shortens all ranks' rows."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime.common.entry_points import Method, Wrapper


def renorm_together(model: nn.Module, _plan: Plan | SplitPlan, device: torch.device) -> dict[nn.Module, Wrapper]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return {table: partial(_forward, table, device) for table in tables if table.max_norm is not None}


def _forward(
    table: Any, device: torch.device, forward: Method, /, input: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if torch.is_grad_enabled() and dist.is_initialized():
        with torch.no_grad():
            used = torch.zeros(table.num_embeddings, device=device).index_fill_(0, input.flatten().to(device).long(), 1)
            dist.all_reduce(used)
            weight = table.weight.data
            norms = torch.linalg.vector_norm(weight, table.norm_type, dim=1)
            is_long = (used.to(norms.device) > 0) & (norms > table.max_norm)
            weight.mul_(torch.where(is_long, table.max_norm / (norms + 1e-7), 1)[:, None])  # as torch computes it
    return forward(input, *args, **kwargs)
