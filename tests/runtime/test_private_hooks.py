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
    assert torch_private.gradient_hooks(tensor) == (None, None)
    tensor.register_hook(abs), tensor.register_post_accumulate_grad_hook(print)
    before, after = torch_private.gradient_hooks(tensor)
    assert (list(before.values()), list(after.values())) == ([abs], [print])
    torch_private.clear_gradient_hooks(tensor)
    (-tensor).sum().backward()
    assert tensor.grad == -1 and before


def test_backward_keeps_graph():
    loss, seen = 3 * torch.ones((), requires_grad=True), []
    loss.register_hook(lambda _: seen.append(torch_private.backward_keeps_graph()))
    loss.backward(retain_graph=True), loss.backward()
    assert seen == [True, False]


def test_a_tensor_changes_its_contents_and_class_in_place():
    tensor, other = nn.Parameter(torch.zeros(2)), torch.ones(3)
    view = tensor[:1]
    torch_private.exchange_contents(tensor, other)
    torch_private.set_class(tensor, torch.Tensor)
    assert type(tensor) is torch.Tensor and tensor.tolist() == [1, 1, 1] and view.tolist() == [0]
    torch_private.mark_as_parameter(other := other.as_subclass(type("Marked", (torch.Tensor,), {})))
    assert isinstance(other, nn.Parameter)


def test_storage_users():
    tensor = torch.zeros(4)
    assert torch_private.storage_users(tensor) == 1
    view = tensor.detach()
    assert torch_private.storage_users(view) == 2


def test_operators():
    operators = (torch.ops.aten.add_, torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor)
    assert list(map(torch_private.changes_arguments, operators)) == [True, True, False]
    assert list(map(torch_private.operator_name, (*operators, torch.add))) == [*["aten::add_"] * 2, "aten::add", None]


def test_where_code_runs():
    def places(_):
        seen.append((torch_private.in_custom_function(), torch_private.in_functorch()))
        with torch_private.outside_functorch():
            assert not torch_private.in_functorch()
        return _

    seen = []
    custom = type("Custom", (torch.autograd.Function,), {"forward": staticmethod(lambda _, x: places(x))})
    for run in (places, custom.apply, torch.vmap(places)):
        run(torch.ones(2))
    assert seen == [(False, False), (True, False), (False, True)]
    assert not torch.vmap(lambda x: x * (not torch_private.is_functorchs(x)))(torch.ones(2)).any()


def test_around_backward_of():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            torch_private.around_backward_of(context, lambda stock: 3 * stock())
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            return gradient

    Same.apply(x := torch.ones((), requires_grad=True)).backward()
    assert x.grad == 3


def test_can_recompute():
    assert torch_private.can_recompute()
    for context in (torch.autograd.forward_ad.dual_level, nn.utils.parametrize.cached):
        with context():
            assert not torch_private.can_recompute()


def test_never_traced():
    seen = []
    look = torch_private.never_traced(lambda x: seen.append(torch.compiler.is_compiling()) or x + 1)
    assert torch.compile(lambda x: look(2 * x), backend="eager")(torch.ones(())) == 3 == look(2)
    assert seen == [False, False]


def test_subclasses_off():
    with torch_private.subclasses_off():
        assert not torch_private.subclasses_are_on()
    assert torch_private.subclasses_are_on()


def test_a_module_is_called_through_one_method():
    module = nn.Sequential(nn.Identity())
    vars(module)[torch_private.CALL_METHOD] = lambda: "ours"
    assert module() == "ours" and list(torch_private.child_table(module)) == ["0"]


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


# wrapper_tensor, share_of, spec_of, dtensor_over, foreach_types: test_sharded_tensors.py
# inner_tensors, new_packed_state, compiles_its_step: test_optimizers.py
# module_being_called: test_a_shallow_copy_of_a_module_runs_itself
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
