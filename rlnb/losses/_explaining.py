"""`explain` for a loss. It prepares the very update that a call would, and words its refusal."""

from typing import Any

from tensordict import TensorDictBase
from torchrl.objectives import LossModule

from rlnb.explaining import Explanation, Reason, explain
from rlnb.losses._loss import NonFunctionalLoss
from rlnb.losses._update import GeneralPath, require
from rlnb.networks import STOOD_IN_FOR, lower, reasons_of
from rlnb.versions import outdated, untried

_CAPTURE = "Wrap the update in rlnb.capture, which serves any loss."

# For each reason that `require` can give: where, the cause and the cure. {} stands for its detail.
_WORDS = {
    "unconverted": ("{}", "It is TorchRL's own loss.", "Pass it through rlnb.non_functional."),
    "no formulas": ("{}", "rlnb has formulas for DQN, SAC, discrete SAC and TD3 only.", _CAPTURE),
    "functional": (
        "functional=True",
        "It asks for vmap.",
        "Set loss.functional = False.",
    ),
    "global mode": (
        "set_skip_existing, or a global module hook",
        "Every module must then be called as it is.",
        "Turn it off.",
    ),
    "subclass": ("{}", "A subclass may have changed any step of the loss.", _CAPTURE),
    "replaced": ("{}", "This method was replaced on the object, so it must be called.", _CAPTURE),
    "same randomness": (
        'set_vmap_randomness("same")',
        "Only vmap can give every critic the same random numbers.",
        'Use "different".',
    ),
    "composite action": ("tensor_keys.action", "The action has several parts.", _CAPTURE),
    "estimator": (
        "value_estimator ({})",
        "It is not a TD(0), TD(1) or TD(λ) estimator as the loss would build it.",
        "Use loss.make_value_estimator with a member of ValueEstimators.",
    ),
    "skip_done_states": (
        "skip_done_states=True",
        "It selects rows by their values.",
        "Leave it out: a NaN after a terminal step does no harm here.",
    ),
    "value_network": (
        "value_network",
        "The first version of SAC has a V network.",
        "Leave it out, as the later version does.",
    ),
    "actor": (
        "actor_network ({})",
        "It is not one of TorchRL's actors that ends in one plain distribution.",
        "Use ProbabilisticActor, with an action that is one tensor.",
    ),
    "dependent critic": (
        "qvalue_network",
        "It reads {}, which the actor writes.",
        "Let the critic compute that entry itself.",
    ),
    "batch": ("the batch ({})", "It is not a plain TensorDict.", "Pass batch.contiguous()."),
    "no next": ("the batch", 'It has no "next".', "Pass whole transitions."),
    "root only": ("the batch", 'It has {} at the root, and not under "next".', "Store it in both."),
    "sequences": (
        "the batch",
        'It lacks an "is_init" flag for each step, or stores only some of the recurrent states.',
        'Add InitTracker to the env. Store states at the root and under "next", or nowhere.',
    ),
    "recurrent": (
        "the recurrent networks",
        "They can be unrolled only if rlnb knows every layer.",
        "See the layers named here.",
    ),
}


@explain.register(LossModule)
def _explain_loss(loss: Any, batch: TensorDictBase | None = None) -> Explanation:
    name, facts = type(loss).__name__, {}
    if batch is not None and not hasattr(batch, "batch_size"):
        raise TypeError(f"A loss's example is a batch in a TensorDict, not a {_text(batch)}.")
    try:
        require(isinstance(loss, NonFunctionalLoss), "unconverted", loss)
        require(loss.fast_path is not None, "no formulas", loss)
        update = loss.fast_path(loss)
        programs, refusals = (update if batch is None else update.read(batch)).programs, []
    except GeneralPath as refusal:
        why, detail = refusal.args
        stale = outdated(STOOD_IN_FOR) if why == "outdated" else untried()
        if why == "outdated" and not stale:
            stale = outdated(loss.fast_path.stands_in_for)
        refusals = [stale or Reason(*(part.format(_text(detail)) for part in _WORDS[why]))]
        programs = detail if why == "recurrent" else _ensembles_of(loss)
    for network, program in programs.items():
        blocked = sum(step.obstacle is not None for step in program.steps)
        facts[network] = f"{len(program.steps) - blocked} of {len(program.steps)} steps lowered"
    layers = [reason for each in programs for reason in reasons_of(programs[each], each)]
    critics = programs.get("qvalue_network")
    loops = critics and not (critics.is_bare and all(step.stacks for step in critics.steps))
    but = "calls its critics one by one" if loops else "calls some layers as they are"
    reasons = tuple(dict.fromkeys(refusals + layers))
    return Explanation(name, not refusals, reasons, facts, but if loops or layers else "")


def _ensembles_of(loss: Any) -> dict[str, Any]:
    """On the general path, rlnb runs only the critics."""
    runs = isinstance(loss, NonFunctionalLoss) and not loss.uses_vmap and not untried()
    critic = vars(loss).get("qvalue_network") if runs else None
    return {} if critic is None else {"qvalue_network": lower(critic)}


def _text(detail: Any) -> str:
    if isinstance(detail, (list, frozenset)):
        return ", ".join(map(str, detail))
    return repr(detail) if isinstance(detail, (str, tuple)) else type(detail).__name__
