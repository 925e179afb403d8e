"""A selection as a graph to draw."""

from collections.abc import Hashable
from typing import Any

from tensordict.nn import TensorDictSequential

from rlnb.subsequence._passes import Flow, Value
from rlnb.subsequence._selecting import Keys, choose_steps


def subsequence_graph(
    sequence: TensorDictSequential, in_keys: Keys = None, out_keys: Keys = None
) -> dict[str, Any]:
    """The dataflow graph of ``sequence``, with the part that ``select_subsequence`` keeps marked.

    The result holds the arguments of ``rlnb.lab.draw_graph``::

        lab.draw_graph(**subsequence_graph(model, out_keys=["action"]))

    A module is the node ``("module", name)``. A key has a node for each time that it is written,
    so the graph has no cycle.
    """
    plan = choose_steps(sequence, in_keys, out_keys)
    whole = Flow(plan.flow.steps, None)
    labels: dict[Hashable, str] = {}
    kinds: dict[Hashable, str] = {}
    edges: dict[tuple[Hashable, Hashable], None] = {}
    marked: set[Hashable] = set()

    def add(value: Value) -> Hashable:
        node = ("key", value.key, value.writer)
        labels[node] = value.key if isinstance(value.key, str) else ".".join(value.key)
        kinds[node] = "key"
        return node

    for index, step in enumerate(whole.steps):
        name = ".".join(step.place)
        module = ("module", name)
        labels[module] = f"{name}\n{step.name}" if step.place[-1].isdigit() else name
        kinds[module] = "module"
        reads, writes = list(map(add, whole.reads[index])), list(map(add, whole.writes[index]))
        edges.update(dict.fromkeys((node, module) for node in reads))
        edges.update(dict.fromkeys((module, node) for node in writes))
        if index in plan.kept:
            marked.update([module], writes)
            for value, node in zip(whole.reads[index], reads, strict=True):
                if value.writer in plan.kept or plan.flow.given.overlapping(value.key):
                    marked.add(node)
    return {"edges": list(edges), "labels": labels, "kinds": kinds, "marked": marked}
