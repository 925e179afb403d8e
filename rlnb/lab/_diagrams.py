"""Diagrams drawn from real objects: dataflow graphs, and which entries share memory."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from rlnb.lab._display import Shown
from rlnb.lab._style import colour, figure, literal, picture

_MARKED = {"facecolor": "#d5f0e8", "edgecolor": colour("rlnb"), "linewidth": 1.6}
_PLAIN = {"facecolor": "#f5f5f5", "edgecolor": "#999999", "linewidth": 0.8}

Point = tuple[float, float]


def draw_graph(
    edges: Iterable[tuple[Hashable, Hashable]],
    *,
    labels: Mapping[Any, str] | None = None,
    kinds: Mapping[Any, str] | None = None,
    marked: Collection[Hashable] = (),
    title: str = "",
) -> Shown:
    """Draw an acyclic graph from left to right.

    A node of kind "key" is round and any other is square. Marked nodes, and the edges between
    them, are green and bold.
    """
    edges, labels, kinds = list(edges), labels or {}, kinds or {}
    nodes = list(dict.fromkeys([*labels, *kinds, *(node for edge in edges for node in edge)]))
    routes, place = _lay_out(nodes, edges)
    names = {node: str(labels.get(node, node)) for node in nodes}

    # Columns are as wide as their longest label, in inches.
    widths = [0.0] * (1 + max((column for column, _ in place.values()), default=0))
    for node, name in names.items():
        longest = max(map(len, name.split("\n")))
        widths[place[node][0]] = max(widths[place[node][0]], 0.075 * longest + 0.2)
    starts = np.cumsum([0.0, *(width + 0.35 for width in widths)])
    at = {node: (starts[c] + widths[c] / 2, 0.6 * row) for node, (c, row) in place.items()}
    reach = max((abs(y) for _, y in at.values()), default=0) + 0.35
    canvas, axes = _blank(max(starts[-1], 0.09 * len(title), 2), 2 * reach, title)
    axes.set(xlim=(-0.15, starts[-1] - 0.2), ylim=(reach, -reach))

    boxes = {}
    for node, name in names.items():
        shape = "round,pad=0.35,rounding_size=0.8" if kinds.get(node) == "key" else "square,pad=0.4"
        boxes[node] = _box(axes, at[node], name, node in marked, shape)
    for route in routes:
        bold = route[0] in marked and route[-1] in marked
        look = _MARKED if bold else _PLAIN
        for tail, head in pairwise(route):
            arrow = {
                "arrowstyle": "-|>" if head in boxes else "-",
                "color": look["edgecolor"],
                "linewidth": look["linewidth"],
                "patchA": boxes.get(tail),
                "patchB": boxes.get(head),
                "shrinkA": 0,
                "shrinkB": 0,
            }
            axes.annotate("", at[head], at[tail], arrowprops=arrow)
    return picture(canvas, f"Diagram: {title}" if title else "Diagram")


def _lay_out(
    nodes: list[Hashable], edges: list[tuple[Hashable, Hashable]]
) -> tuple[list[list[Hashable]], dict[Hashable, tuple[int, float]]]:
    """Return each edge's route, and the column and row of each node and waypoint."""
    parents: dict[Hashable, list[Hashable]] = {node: [] for node in nodes}
    for tail, head in edges:
        parents[head].append(tail)
    column: dict[Hashable, int] = {}
    for node in TopologicalSorter(parents).static_order():
        column[node] = 1 + max((column[parent] for parent in parents[node]), default=-1)
    for node in nodes:
        if not parents[node]:  # an input sits just before its first reader
            column[node] = min((column[h] for t, h in edges if t == node), default=1) - 1

    # An edge that spans columns gets a waypoint in each, so that it passes between the boxes.
    routes, neighbours = [], defaultdict(list)
    for tail, head in edges:
        waypoints = {object(): c for c in range(column[tail] + 1, column[head])}
        column.update(waypoints.items())
        routes.append([tail, *waypoints, head])
        for left, right in pairwise(routes[-1]):
            neighbours[right, -1].append(left)
            neighbours[left, 1].append(right)

    # Sorting each column by the mean row of its neighbours removes most crossings.
    columns = [[n for n in column if column[n] == c] for c in sorted(set(column.values()))]
    row = {n: i - (len(members) - 1) / 2 for members in columns for i, n in enumerate(members)}
    for side in (-1, 1, -1):
        for members in columns[::-side]:
            pull = {n: fmean([row[m] for m in neighbours[n, side]] or [row[n]]) for n in members}
            members.sort(key=pull.__getitem__)
            row.update({n: i - (len(members) - 1) / 2 for i, n in enumerate(members)})
    return routes, {node: (column[node], row[node]) for node in column}


def draw_sharing(trees: Mapping[str, Any], *, title: str = "") -> Shown:
    """Draw each entry of TensorDicts, modules or dicts with a line to the memory it points at.

    The first tree is on the left and the others on the right. Shared memory is green and bold.
    """
    sides: tuple[list, list] = ([], [])
    storages: dict[int, torch.Tensor] = {}
    users: defaultdict[int, int] = defaultdict(int)
    for index, (name, tree) in enumerate(trees.items()):
        lines = sides[index > 0]
        lines.append((name, None))
        for path, tensor in _leaves(tree):
            address = tensor.untyped_storage().data_ptr()
            storages.setdefault(address, tensor)
            users[address] += 1
            lines.append((path, address))

    height = max(*map(len, sides), len(storages) + 1)
    canvas, axes = _blank(7.5, 0.34 * height + 0.1, title)
    axes.set(xlim=(0, 1), ylim=(height - 0.4, -0.5))
    axes.text(0.5, 0, "memory", ha="center", va="center", fontsize=10, weight="bold")
    rows = {address: row for row, address in enumerate(storages, 1)}
    for address, tensor in storages.items():
        _box(axes, (0.5, rows[address]), _preview(tensor), users[address] > 1, "square,pad=0.3")
    for lines, x, edge, align in zip(
        sides, (0.27, 0.73), (0.4, 0.6), ("right", "left"), strict=True
    ):
        for row, (text, address) in enumerate(lines):
            font = {"weight": "bold"} if address is None else {"family": "monospace", "size": 9}
            axes.text(x, row, literal(text), ha=align, va="center", **font)
            if address is not None:
                look = _MARKED if users[address] > 1 else _PLAIN
                xs, ys = [x + (edge - x) / 12, edge, 0.5], [row, rows[address], rows[address]]
                axes.plot(xs, ys, color=look["edgecolor"], linewidth=look["linewidth"])
    return picture(canvas, f"Diagram: {title}" if title else "Diagram")


def _leaves(tree: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(tree, torch.Tensor):
        yield path or "tensor", tree
    elif is_non_tensor(tree):
        return
    elif isinstance(tree, LazyStackedTensorDict):
        yield from _leaves(tree.tensordicts, path)
    elif isinstance(tree, list | tuple):
        for index, member in enumerate(tree):
            yield from _leaves(member, f"{path}[{index}]")
    elif isinstance(tree, Mapping) or is_tensor_collection(tree):
        for key, entry in tree.items():
            yield from _leaves(entry, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, torch.nn.Module):
        yield from _leaves(tree.state_dict(), path)


def _preview(tensor: torch.Tensor) -> str:
    if tensor.numel() > 3:
        return f"shape {list(tensor.shape)}"
    values = tensor.flatten().tolist()
    return ", ".join(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)


def _blank(width: float, height: float, title: str) -> tuple[Any, Any]:
    canvas, axes = figure(width=width, height=height + (0.3 if title else 0))
    axes.set_axis_off()
    axes.set_title(literal(title), fontsize=10)
    return canvas, axes


def _box(axes: Any, at: Point, text: str, marked: bool, shape: str) -> Any:
    look = {"boxstyle": shape, **(_MARKED if marked else _PLAIN)}
    label = axes.text(*at, literal(text), ha="center", va="center", fontsize=9, bbox=look)
    return label.get_bbox_patch()
