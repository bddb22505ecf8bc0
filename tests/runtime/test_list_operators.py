"""Operators on lists of sharded tensors give what they give on whole ones."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate

from fsdpkit.runtime import torch_private
from tests.models import CASES, StemAndPairs
from tests.parity import assert_same_weights, backward_both, pair, whole

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize(
    ("kind", "options", "order"),
    [
        ("AdamW", {"foreach": True, "amsgrad": True, "eps": 1e-3}, 2),
        ("Adam", {"fused": True, "eps": 1e-3}, 1),
        ("SGD", {"foreach": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 3),
        ("RMSprop", {"foreach": True, "centered": True, "eps": 1e-2}, 2),
        ("Adamax", {"foreach": True, "maximize": True, "eps": 1e-3}, 2),
    ],
)
def test_optimizers_and_clipping(kind, options, order):
    models = pair(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(StemAndPairs()).eval())
    optimizers = [getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options) for model in models]
    with patch.object(torch_private, "share_of", wraps=torch_private.share_of) as share_of:
        for step in range(2):
            backward_both(*models, CASES["stem_and_pairs"], step=step)
            norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.1, order, foreach=True) for model in models]
            assert float(norms[1]) == pytest.approx(float(norms[0]), rel=1e-5)
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
    assert_same_weights(*models)
    assert share_of.call_count > 6 * len(list(models[0].parameters()))


def test_lists_that_do_not_line_up_are_left_to_dtensor():
    _, model = pair(lambda: nn.Linear(4, 4))
    weight = model.weight.detach()
    expected, mesh = whole(weight), weight.device_mesh
    replica = DTensor.from_local(expected, mesh, [Replicate()])
    twice = DTensor.from_local(expected, mesh, [Partial()])
    for other, value in ((replica, expected), (twice, 2 * expected)):
        torch.testing.assert_close(whole(torch._foreach_add([weight], [other])[0]), expected + value)
    torch.testing.assert_close(whole(torch._foreach_abs([twice])[0]), 2 * expected.abs())
    assert torch._foreach_mul([weight.long()], 0.5)[0].dtype == torch.float32
