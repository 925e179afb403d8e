"""cuDNN's rules for RNNs, as PyTorch's source gives them, imitated on the simulated device.

cuDNN wants an RNN's weights side by side in one buffer that holds nothing else. Given any others,
PyTorch warns and copies them at each call. `flatten_parameters` moves them into such a buffer.
"""

import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.devices.simulated import NAME, aten, note, unobserved


def is_flat(weights):
    address = weights[0].untyped_storage().data_ptr()
    for weight in weights:
        if weight.data_ptr() != address or not weight.is_contiguous():
            return False
        address += weight.nbytes
    return True


def flatten_parameters(rnn):
    weights = rnn._flat_weights
    if not all(isinstance(w, torch.Tensor) and w.device.type == NAME for w in weights):
        return
    if len({weight.data_ptr() for weight in weights}) < len(weights):
        return
    note("flatten")
    flat = torch.cat([weight.detach().flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.data = part.view(weight.shape)


def _on_the_host(op, x, *rest, sizes=()):
    if any(isinstance(t, torch.Tensor) and t.is_cpu for t in tree_leaves((x, rest))):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    with unobserved():
        x, rest = tree_map_only(torch.Tensor, torch.Tensor.cpu, (x, rest))
        return tree_map_only(torch.Tensor, lambda t: t.to(NAME), op(x, *sizes, *rest))


def _whole_sequence(op, x, *rest):
    sizes, rest = (rest[:1], rest[1:]) if op._overloadname == "data" else ((), rest)
    state, weights, _, _, _, training, *_ = rest
    if not all(size.is_cpu for size in sizes):
        raise RuntimeError("batch_sizes tensor should be on CPU.")
    if not all(part.is_contiguous() for part in tree_leaves(state)):
        raise RuntimeError("rnn: hx is not contiguous")
    if not is_flat(weights):
        note("rnn weight copy")
        warnings.warn("RNN module weights are not one contiguous chunk of memory.", stacklevel=2)
    results = _on_the_host(op, x, *rest, sizes=sizes)
    if not training and results[0].requires_grad:
        results[0].register_hook(_refuse_backward)
    return results


def _refuse_backward(_):
    """An error on a GPU. Here one would end the process, so the checks' `device` looks for this."""
    note("rnn backward outside training mode")


_ops = torch.ops.aten
for _key in ("AutogradPrivateUse1", "PrivateUse1"):
    for _op in (_ops.lstm.input, _ops.lstm.data, _ops.gru.input, _ops.gru.data):
        aten.impl(_op, partial(_whole_sequence, _op), _key)
    for _op in (_ops.lstm_cell.default, _ops.gru_cell.default):
        aten.impl(_op, partial(_on_the_host, _op), _key)
torch.nn.RNNBase.flatten_parameters = flatten_parameters
