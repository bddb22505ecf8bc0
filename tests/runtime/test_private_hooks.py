"""Each test fails when the private part of torch or Lightning that it names changes."""

import importlib

import pytest
import torch
from torch import nn

from fsdpkit.integrations.lightning import private as lightning_private
from fsdpkit.runtime import torch_private


def test_backward_id_and_after_backward():
    events = []

    def hook(_):
        events.append(torch_private.backward_id() != torch_private.NOT_IN_BACKWARD)
        torch_private.after_backward(lambda: events.append(weight.grad.item()))

    weight = torch.ones((), requires_grad=True)
    loss = 3 * weight
    loss.register_hook(hook)
    loss.backward()
    assert events == [True, 3]
    assert torch_private.backward_id() == torch_private.NOT_IN_BACKWARD


def test_backward_reaches():
    a, b = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    product, reached = a * b, []
    edges = product.grad_fn.next_functions
    product.register_hook(lambda _: reached.extend(torch_private.backward_reaches(node) for node, _ in edges))
    product.sum().backward(inputs=[b])
    assert reached == [False, True]


def test_write_count_and_view_base():
    tensor = torch.zeros(4)
    before = torch_private.write_count(tensor)
    tensor[1:].add_(1)
    assert torch_private.write_count(tensor) == before + 1
    assert torch_private.view_base(tensor[1:][1:]) is torch_private.view_base(tensor) is tensor


def test_innermost_function_mode():
    before = torch_private.innermost_function_mode()
    with torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode() as inner:
        assert torch_private.innermost_function_mode() is inner
    assert torch_private.innermost_function_mode() is before


def test_shapes_without_values():
    with torch_private.shapes_without_values(), torch.autocast("cpu"):
        product = torch.empty(2**20, 2**20) @ torch.empty(2**20, 2**20)
    assert product.untyped_storage().nbytes() == 2 * 2**40


def test_gradient_hooks():
    tensor = torch.zeros(1, requires_grad=True)
    assert torch_private.gradient_hooks(tensor) == ([], [])
    tensor.register_hook(abs), tensor.register_post_accumulate_grad_hook(print)
    assert torch_private.gradient_hooks(tensor) == ([abs], [print])


def test_modules_read_their_parameter_table():
    class Table(dict):
        def __getitem__(self, name):
            return "by attribute"

        def items(self):
            return []

    module = nn.Linear(1, 1)
    torch_private.set_parameter_table(module, Table(torch_private.parameter_table(module)))
    assert (module.weight, list(module.parameters()), module.state_dict()) == ("by attribute", [], {})


def test_conversions_share_one_method():
    module, calls = nn.Linear(1, 1), []
    setattr(module, torch_private.CONVERSION_METHOD, calls.append)
    module.to("cpu"), module.half(), module.cpu(), nn.Sequential(module).float()
    assert len(calls) == 4


def test_the_name_of_a_compiled_module():
    module = nn.Linear(1, 1)
    assert dict(torch.compile(module, backend="eager").named_children()) == {torch_private.COMPILED_CHILD: module}


def test_transformers_sees_the_fsdp_mark():
    from transformers.generation.utils import is_fsdp_managed_module

    module = nn.Linear(1, 1)
    torch_private.mark_as_fsdp(module)
    assert is_fsdp_managed_module(module)


# make_loss_scaling_agree: test_an_overflow_in_one_shard_skips_the_step_on_every_rank
# intercept_data_assignment: test_assigning_to_data_between_steps
# intercept_conversion_to_numbers: test_a_statistic_is_that_of_the_whole_tensor
# handle_for_dtensors, share_of, layout_of, laid_out_as: test_list_operators.py
# copy_each: test_replicate.py
# refuse_ddp: test_what_would_silently_break_a_sharded_model
# fsdp1_mixed_precision: test_norms_stay_fp32


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("precision", [None, 32, "16-mixed"])
def test_lightning(package, precision):
    pl, written = importlib.import_module(package), []

    class Probe(lightning_private.NoLauncherForOneProcess, pl.strategies.DDPStrategy):
        def set_world_ranks(self):
            written.append(lightning_private.precision_argument())

    one, two = (
        pl.Trainer(
            accelerator="cpu", devices=devices, strategy=Probe(), precision=precision, sync_batchnorm=True
        ).strategy
        for devices in (1, 2)
    )
    assert written == [precision] * 2
    assert one.launcher is None and two.launcher is not None
    assert isinstance(lightning_private.sync_batchnorm_plugin(one), pl.plugins.TorchSyncBatchNorm)
    lightning_private.default_backend(one, "cpu:gloo")
    assert one.process_group_backend == "cpu:gloo"


# control_backward_sync: test_fabric


def test_transformers_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    from fsdpkit.integrations.transformers_trainer import GPU_COUNT, PRIVATE_METHODS

    assert set(PRIVATE_METHODS) <= vars(Trainer).keys()
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    setattr(arguments, GPU_COUNT, 3)
    assert arguments.n_gpu == 3
