"""Each small edit of a solution is refused, unless it is listed here as a right answer too."""

import pytest

from rlnb.lab.exercises._judging import Judge
from tests.lessons.mutants import mutants
from tests.lessons.test_course import EXERCISES, name

SAME_DIMENSION = "for a tensor of this rank, both numbers name one dimension"
EMPTY_PASS = "the extra pass works on empty slices"

# By solution: a part of the edited line, and why the function is still right.
EQUIVALENT = {
    "returns_by_doubling": {"reach <= rewards": EMPTY_PASS},
    "pairs_once": {"return pairs.values()": "the text asks for the pairs, not for a list"},
    "encode_variables": {"widths.cumsum(-1)": SAME_DIMENSION},
    "draw_from_rows": {
        "mask.cumsum(1)": SAME_DIMENSION,
        "rank).sum(1)": SAME_DIMENSION,
        "rank = torch.rand(len(mask), 1) * seen[:, -1:]": "an integer is <= x if it is <= floor(x)",
    },
    "prepare_run": {"out_keys[-1]": "each member has one key there"},
    "all_pairs": {"in_dims=(-1, None)": SAME_DIMENSION},
    "loop_ensemble": {"(weight for weight": "iterating over a tensor unbinds it"},
    "time_in_episode": {"shape[1]": SAME_DIMENSION, "cummax(1)": SAME_DIMENSION},
    "record_copies": {"in rows[-1]": "every row has the same keys"},
    "number_trajectories": {
        "unused += ended.sum()": "a tensor of one number serves as the number",
        "cumsum(-1)": SAME_DIMENSION,
    },
    "fast_training": {
        "no loss = rlnb.non_functional": "the stock loss fits the budget too",
        "amax(1)": SAME_DIMENSION,
        ".mean())": "a tensor of one number serves as the number",
    },
    "only_makes_a_view": {
        "not any(map(torch.is_tensor": "a kernel returns tensors only, or none",
        "return any(": "either all of a kernel's results are views, or none is",
    },
    "find_rows": {"totals.cumsum(-1)": SAME_DIMENSION},
    "clipped_gain": {"minimum(ratio.clamp": "a minimum is symmetric"},
    "returns_so_far": {
        "~done[:-1], 1": "flags multiply as 0 and 1 do",
        "reach <= len": EMPTY_PASS,
    },
    "parted": {"return ((actual": "a tensor of one flag serves as the flag"},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exercise", EXERCISES, ids=name)
def test_every_mutant_is_refused_or_known_to_be_right(exercise):
    judge, known = Judge(exercise), EQUIVALENT.get(name(exercise), {})
    every = list(mutants(exercise.solution))
    passed = [line for line, mutant in every if judge.first_failure(mutant) is None]
    assert every
    assert [line for line in passed if not any(part in line for part in known)] == []
    assert len(passed) == len(known), "each entry excuses one mutant"
