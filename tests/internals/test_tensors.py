import torch

from rlnb._internals.tensors import edit_count


def test_edit_count_grows_with_edits_through_views():
    tensor = torch.zeros(4)
    tensor[1:].add_(1)
    assert edit_count(tensor) == 1
    tensor[0] = 1
    assert edit_count(tensor) == 2


def test_a_tensor_from_inference_mode_has_no_edit_count():
    with torch.inference_mode():
        tensor = torch.zeros(1).add_(1)
    assert (edit_count(tensor), edit_count(tensor, unknown=-1)) == (0, -1)
