import torch

from rlnb._internals.dispatch import TorchDispatchMode, tree_leaves


def test_a_dispatch_mode_sees_each_operation():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation.overloadpacket.__name__)
            return operation(*args, **kwargs)

    with Watch():
        torch.ones(2).neg()
    assert seen == ["ones", "neg"]


def test_tree_leaves_flattens_containers():
    assert tree_leaves(([1, 2], {"a": 3})) == [1, 2, 3]
