from tensordict.nn import TensorDictSequential as Seq

from rlnb import lab
from rlnb.subsequence import subsequence_graph
from tests.subsequence.helpers import actor_critic, mixes


def test_each_write_is_a_node_and_the_kept_part_is_marked():
    graph = subsequence_graph(Seq(mixes("x > h, h > h, h > p.y, h > w")), ["h"], ["p"])
    short = {node: label.split("\n")[0] for node, label in graph["labels"].items()}
    arrows = [f"{short[tail]}>{short[head]}" for tail, head in graph["edges"]]
    assert arrows == ["x>0", "0>h", "h>1", "1>h", "h>2", "2>p.y", "h>3", "3>w"]
    assert sorted(short[node] for node in graph["marked"]) == ["1", "2", "h", "h", "p.y"]


def test_the_lab_draws_it():
    graph = subsequence_graph(actor_critic(), out_keys=["loc"])
    assert {name for kind, name, *_ in graph["marked"] if kind == "module"} == {"0", "1.0"}
    assert lab.draw_graph(**graph).png.startswith(b"\x89PNG")
