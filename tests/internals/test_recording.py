import gc
import types

import pytest
import torch
from tensordict import TensorDict, TensorDictParams
from torch.overrides import TorchFunctionMode

from rlnb._internals import recording as private
from rlnb.recording.tape import KernelTracer

aten = torch.ops.aten


@pytest.mark.parametrize("holder", ["object", "class", "module"])
def test_a_dicts_version_counts_each_edit_of_an_attribute(holder):
    class Owner:
        def __init__(self):
            self.value = 0

    owner = {"object": Owner(), "class": Owner, "module": types.ModuleType("owner")}[holder]
    live = gc.get_referents(vars(owner))[0] if holder == "class" else vars(owner)
    private.count_edits_of(live)
    versions = set()
    for number in range(300):  # by then Python has specialised the instruction
        owner.value = number + 1
        versions.add(private.dict_version(live))
    assert len(versions) == 300 and None not in live


def test_ids_of_storages_and_generators():
    x, generator = torch.ones(2), torch.Generator()
    assert private.storage_id(x[1:]) == private.id_of_storage(x.untyped_storage())
    assert private.storage_id(x.clone()) != private.storage_id(x)
    assert private.generator_id(generator) != private.generator_id(torch.default_generator)


def test_a_kernels_name_parameters_and_bindings():
    op, x = aten.add_.Tensor, torch.ones(1)
    assert private.kernel_name(op) == "add_" and private.parameters_of(op)[0].alias_info.is_write
    assert private.unwrapped(op)(x, x).item() == 2
    for home, name in zip(private.BINDINGS, ("addmm", "softplus", "add_"), strict=True):
        assert callable(getattr(home, name))
    assert torch.Tensor.add_.__objclass__ in private.TENSOR_CLASSES
    assert torch.nn.functional.linear.__module__ in private.KERNEL_MODULES


def test_modes_can_be_left_out():
    seen, x = [], torch.ones(1)

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Functions(), KernelTracer(lambda *kernel: seen.append(kernel)):
        with private.without_function_modes(), private.without_dispatch_modes():
            x.neg()
        assert not seen
        x._version  # noqa: B018
    assert seen[0].__self__ is private.EDIT_COUNTER
    with torch.autocast("cpu"), private.without_autocast(), private.InferenceMode(True):
        product = x[None] @ x[None]
    assert product.dtype is torch.float32 and product.is_inference()


def test_versions_hooks_and_spent_graphs():
    weight = torch.ones(1, requires_grad=True)
    private.bump_versions([weight])
    assert weight._version == 1 and private.gradient_settings(weight) == (True, None, None)
    weight.register_hook(abs), weight.register_post_accumulate_grad_hook(lambda _: None)
    assert all(private.gradient_settings(weight))
    error = weight.square().sum()
    assert not private.has_spent_graph(error)
    error.backward()
    assert private.has_spent_graph(error)
    optimizer = torch.optim.SGD([weight])
    assert not private.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert private.has_step_hooks(optimizer)


def test_settings_transforms_and_unusual_tensors():
    before, x = private.torch_settings(), torch.ones(1)
    for mode in (torch.no_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")):
        with mode():
            assert private.torch_settings() != before
    assert torch.vmap(lambda x: x * private.under_transform())(x) and not private.under_transform()
    unusual = x.to_sparse(), x.to("meta"), x.cfloat().conj()
    assert private.is_ordinary(x) and not any(map(private.is_ordinary, unusual))


def test_trees_of_weights_and_bookkeeping():
    weight = torch.nn.Parameter(torch.ones(1))
    tree = TensorDictParams(TensorDict(weight=weight), no_convert=True)
    assert private.is_weights_tree(tree)
    assert private.tree_of(tree) == (TensorDictParams, ((), ("weight",), (weight,)))
    assert "_cache" in private.bookkeeping_of(tree) - private.bookkeeping_of(torch.nn.Tanh())
