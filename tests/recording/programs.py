"""Small random programs, each run with its function plain and captured.

`python -m tests.recording.programs 0 1000` tries that range of seeds, and prints each fault.
"""

import random
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

import rlnb
from tests.recording import ingredients
from tests.recording.twins import snapshot

_PRELUDE = compile(ingredients.PRELUDE, "<prelude>", "exec")
_STATE = """
state, rows, fixed, seen = torch.randn(2), torch.randn(3, 2), torch.randn(2), []
box = {'v': torch.randn(2), 'w': torch.randn(2)}
w = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([w], 0.1, momentum=0.5)
"""
_OBSERVED = "state, rows, box, w, w.grad, len(seen)"


def _fill(piece, holder="", value=""):
    return (
        piece.replace("@wrap", "\0").replace("@", holder).replace("$", value).replace("\0", "@wrap")
    )


def program(seed):
    """The source that sets a function up, and the statements that then call it and edit things."""
    rng = random.Random(seed)
    pick = rng.choice
    levels = [*rng.choices(ingredients.HOLDERS, k=pick([0, 1, 1, 1, 2])), pick(ingredients.LEAVES)]
    reads = [pick(level[1]) for level in levels]

    def made(depth, number):
        for make, _, _ in reversed(levels[depth:]):
            number = _fill(make, value=number)
        return number

    def read(root, depth):
        for each in reads[:depth]:
            root = _fill(each, root)
        return root

    def write(root, number):
        depth = rng.randrange(len(levels))
        return _fill(pick(levels[depth][2] or ["pass"]), read(root, depth), made(depth + 1, number))

    define, call, root, assign = pick(ingredients.ROOTS)
    pack, unpack, argument_writes = pick(ingredients.ARGUMENTS)
    needs, extra, extra_edits = pick(ingredients.EXTRAS) if rng.random() < 0.5 else ("", "", [])
    body = [f"x = {_fill(pick(unpack), 'given')}"]
    body += [f"y = x * {_fill(pick(ingredients.PLACES), read('root', len(levels)))}", extra]
    if rng.random() < 0.25:
        number = pick(
            ["2.0", "3.0", f"1.0 + float(torch.as_tensor({read('root', len(levels))}).sum())"]
        )
        body.insert(pick([1, 3]), write("root", number))
    if argument_writes and rng.random() < 0.25:
        body.insert(pick([2, 3]), _fill(pick(argument_writes), "given"))
    body.append(pick(["return y.detach()", "return {'y': y.detach(), 'x': x}"]))
    define = _fill(define, value=made(0, "2.0")).replace(
        "BODY", "\n".join(f"    {x}" for x in body)
    )

    statements, source = [], pick(ingredients.SOURCES)
    for step in range(14):
        if step in (4, 8, 11):
            number = f"{step}.0"
            edits = [write(root, number)] * 3 + [_fill(assign, value=made(0, number))]
            edits += [_fill(pick(extra_edits), value=number)] * 4 if extra_edits else []
            statements.append(pick(edits))
            source = pick(ingredients.SOURCES) if rng.random() < 0.4 else source
        given = "box" if (pack, source) == ("{'v': $}", "box['v']") else _fill(pack, value=source)
        statements.append(f"step = {step}; given = {given}; result = {_fill(call, 'given')}")
        statements.append(f"shown = result, given, {_OBSERVED}")
    statements.append(f"shown = {read(root, len(levels))}")
    return f"{needs}\n{define}", statements


def _described(value):
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, (dict, list, tuple)) or hasattr(value, "__dataclass_fields__"):
        items = (
            value
            if isinstance(value, (list, tuple))
            else getattr(value, "__dict__", value) or value
        )
        return [*map(_described, items.items() if isinstance(items, dict) else items)]
    return snapshot(value), isinstance(value, torch.Tensor) and list(vars(value))


def _run(setup, statements, wrap):
    """What each statement showed, or the kind of error that it raised."""
    torch.manual_seed(0), np.random.seed(0)
    with pytest.MonkeyPatch.context() as patch:
        names, log = {"__name__": "program", "wrap": wrap, "patch": patch}, []
        exec(_PRELUDE, names)
        for code in (setup, *statements):
            try:
                exec(code, names)
                log.append(_described(names.pop("shown", None)))
            except Exception as error:
                log.append(type(error).__name__)
    return log


def compare(setup, statements):
    """The number of replays, or None if the plain program raises at once. Raises if they part."""
    captured = []

    def capture(function):
        captured.append(rlnb.capture(function))
        return captured[0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = _run(_STATE + setup, statements, lambda function: function)
        if any(type(each) is str for each in expected[:2]):
            return None
        actual = _run(_STATE + setup, statements, capture)
    for n, (a, b) in enumerate(zip(expected, actual, strict=True)):
        edits = [each for each in statements[:n] if not each.startswith(("shown", "step"))]
        assert a == b, "\n".join([setup, *edits, *statements[max(0, n - 2) : n]])
    return captured[0].counts["replayed"]


def outcome(seed):
    """One of "replayed", "eager" and "invalid", or else the program up to its fault."""
    try:
        replays = compare(*program(seed))
    except AssertionError as fault:
        return f"# seed {seed}\n{fault}"
    return "invalid" if replays is None else "replayed" if replays else "eager"


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        found = outcome(seed)
        counts["fault" if "\n" in found else found] += 1
        if "\n" in found:
            print(found, end="\n\n", flush=True)
    print(dict(counts))
