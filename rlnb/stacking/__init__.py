"""Many agents as one: a loop that was written for one agent runs once, for all of them.

`agents` builds the members and runs the loop with their dimension hidden (`hiding`). What the loop
gets in place of a part calls each member's in turn (`parts`), unless it is of a kind that runs once
for all: a captured function, a collector or a buffer. Their memory lies in `blocks`.
"""

from rlnb.stacking.agents import Agents
from rlnb.stacking.hiding import MembersDiffer
from rlnb.stacking.parts import for_each_member

__all__ = ["Agents", "MembersDiffer", "for_each_member"]
