"""The fast path: binding one call of a TorchRL loss to the formulas, if it is understood."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import dispatch, set_interaction_type
from torch import Tensor
from torchrl.modules import set_recurrent_mode
from torchrl.objectives.value import TD0Estimator, TD1Estimator, TDLambdaEstimator

from rlnb._internals.containers import entries_of, find, new_like
from rlnb._internals.losses import reduce_loss, weighting_keys
from rlnb._internals.methods import Methods
from rlnb.boundaries import terminated_in
from rlnb.losses._base import derived_class
from rlnb.losses._estimators import NonFunctionalEstimator
from rlnb.losses._formulas import td_target
from rlnb.losses._layers import mend_layers, restore
from rlnb.losses._loss import COUNTERPARTS
from rlnb.losses._terminal_steps import finite_where_terminated
from rlnb.losses.recurrent import History
from rlnb.networks import Program, Values, Weights, obstacle_everywhere, replaced_methods
from rlnb.versions import outdated

# For each estimator that is understood, converted or not, TorchRL's own class.
_ESTIMATORS = {kind: kind for kind in (TD0Estimator, TD1Estimator, TDLambdaEstimator)}
_ESTIMATORS |= {derived_class(NonFunctionalEstimator, kind): kind for kind in _ESTIMATORS}


class GeneralPath(Exception):
    """This call is for TorchRL's own code. It is raised before anything has been computed."""


def require(condition: object, reason: str, detail: Any = None) -> None:
    """`reason` is a key of the table in `_explaining`, which has the words."""
    if not condition:
        raise GeneralPath(reason, detail)


class Update:
    """One call of a loss. A subclass has a method for each of TorchRL's that it stands in for."""

    stands_in_for: Methods
    root: TensorDict
    next: Any
    history: History | None = None

    def __init__(self, loss: Any, value_network: Any = None) -> None:
        """Lowers the networks. `read` then takes the batch. Each may raise `GeneralPath`."""
        require((everywhere := obstacle_everywhere()) is None, everywhere or "")
        require(not outdated(self.stands_in_for), "outdated")
        require(not loss.uses_vmap, "functional")
        require(type(loss) in COUNTERPARTS.values(), "subclass", loss)
        require(not (replaced := replaced_methods(loss)), "replaced", replaced)
        require(loss.vmap_randomness != "same", "same randomness")
        self.loss, self.keys, self.estimator = loss, loss.tensor_keys, loss.value_estimator
        require(isinstance(self.keys.action, (str, tuple)), "composite action")
        self.action_key = unravel_key(self.keys.action)
        require(type(self.estimator) in _ESTIMATORS, "estimator", self.estimator)
        require(self.estimator.value_network is value_network, "estimator", self.estimator)
        require(not (replaced := replaced_methods(self.estimator)), "replaced", replaced)
        self.programs: dict[str, Program] = {}
        self.ensemble = vars(loss).get("qvalue_network")  # the network whose weights are stacked

    def use(self, **programs: Program) -> None:
        """Takes the networks, under the names that the loss has for them."""
        self.programs = programs
        if self.loss.recurrence:
            require(not any(each.opaque for each in programs.values()), "recurrent", programs)
        if "actor_network" in programs:  # TorchRL lets a critic read what the actor has written
            written = programs["actor_network"].module.out_keys
            reads = programs["qvalue_network"].module.in_keys
            shared = [key for key in reads if key in written and key != self.action_key]
            require(not shared, "dependent critic", shared)

    def read(self, batch: TensorDictBase) -> "Update":
        require(type(batch) is TensorDict, "batch", batch)
        self.root, self.next = batch, entries_of(batch).get("next")
        require(type(self.next) is TensorDict, "no next" if self.next is None else "batch", batch)
        if recurrence := self.loss.recurrence:
            recurrence.action_key = self.action_key
            require((sequences := recurrence.sequences(batch)) is not None, "sequences")
            self.history = History(sequences, batch, self.action_key, self.ensemble)
        if any(program.opaque for program in self.programs.values()):
            self.next = self._finite_next()  # a layer such as batch norm would spread a NaN
        return self

    @classmethod
    def before(cls, general: Callable[..., Any], name: str) -> Callable[..., Any]:
        """A loss's method that tries this class's method `name` first, and then `general`."""

        def attempt(loss: Any, batch: TensorDictBase) -> Any:
            try:
                update = cls(loss).read(batch)
            except GeneralPath as refusal:
                if refusal.args[0] == "no next" and name != "actor_loss":
                    raise KeyError(
                        f"The batch has {list(batch.keys())} but no 'next'. Pass whole "
                        "transitions, as a collector yields them."
                    ) from None
                return NotImplemented
            if all(program.repeatable for program in update.programs.values()):
                return getattr(update, name)()
            opaque = [program.owner for program in update.programs.values() if program.opaque]
            undo = mend_layers(opaque, batch, noise=True)
            try:  # TorchRL's losses set these modes, which no other network reads
                mode = loss.deterministic_sampling_mode
                with set_interaction_type(mode), set_recurrent_mode(True):
                    return getattr(update, name)()
            finally:
                restore(undo)

        # Where episodes end decides every shape, so there would be only scraps to compile.
        uncompiled = torch.compiler.disable(attempt)

        def on_batch(self: Any, tensordict: TensorDictBase) -> Any:
            run = uncompiled if torch.compiler.is_compiling() and self.recurrence else attempt
            result = run(self, tensordict)
            return general(self, tensordict) if result is NotImplemented else result

        # tensordict's `dispatch` leaves this mark on a method that also takes keywords.
        on_keywords = dispatch(on_batch) if hasattr(general, "__signature__") else on_batch

        @wraps(general)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_simple = len(args) == 1 and type(args[0]) is TensorDict
            return (on_batch if is_simple else on_keywords)(self, *args, **kwargs)

        return method

    def now(self, program: Program, weights: Weights, action: Tensor | None = None) -> Any:
        """A network's outputs on the current steps, for the stored action or the given one."""
        program = program if self.history is None else self.history.now(program)
        return self._run(program, self._with_action(self.root, action), weights)

    def after(self, program: Program, weights: Weights, action: Tensor | None = None) -> Any:
        """Its outputs on the following steps."""
        data = self._with_action(self.next, action)
        if self.history is None or not program.recurrent:
            return self._run(program, data, weights)
        return self.history.after(program, data, partial(self._run, weights=weights))

    def both(self, program: Program, weights: Weights) -> tuple[Values, Values] | None:
        """`now` and `after` from one pass over a recurrent network, if that gives the same."""
        history = self.history
        return None if history is None else history.both(program, weights, self._finite_next)

    def returns(self, next_value: Tensor) -> Tensor:
        """The target for each step, from the value of the state that follows it: [*batch, 1]."""
        estimator, kind = self.estimator, _ESTIMATORS[type(self.estimator)]
        keys, gamma = estimator.tensor_keys, estimator.gamma
        reward, terminated = find(self.next, keys.reward), terminated_in(self.next, keys)
        if reward is None:
            raise KeyError(
                f"The batch lacks {('next', keys.reward)}. Add it, or rename it with set_keys."
            )
        if type(terminated) is Tensor and terminated.shape == next_value.shape:
            if (
                kind is TD0Estimator
                and not estimator.average_rewards
                and find(self.root, keys.steps_to_next_obs) is None
                and reward.shape == next_value.shape
                and reward.dtype == next_value.dtype == gamma.dtype
                and terminated.dtype is torch.bool
            ):
                return td_target(reward, terminated, gamma, next_value)
            next_value = next_value.masked_fill(terminated.bool(), 0)
        # An estimator that normalises rewards writes them back.
        batch = self.root.copy() if estimator.average_rewards else self.root
        if terminated is not None and find(self.next, keys.terminated) is None:
            batch = batch.copy().set(("next", keys.terminated), terminated)
        return kind.value_estimate(estimator, batch, next_value=next_value)

    def reduce(self, values: Tensor) -> Tensor:
        """Applies the loss's reduction, with the masks and priority weights in the batch."""
        return values.mean() if self.takes_mean() else reduce_loss(self.loss, values, self.root)

    def takes_mean(self) -> bool:
        """Whether the reduction is a plain mean."""
        for key in weighting_keys(self.loss):
            if find(self.root, key) is not None:
                return False
        return self.loss.reduction == "mean"

    def _finite_next(self) -> TensorDict:
        reads = [key for program in self.programs.values() for key in program.reads]
        return self.next.copy().update(finite_where_terminated(self.next, reads, self.keys))

    def _run(self, program: Program, data: Any, weights: Weights) -> Any:
        if program.owner is not self.ensemble:
            return program(weights, data)
        stacks = (stack for own in weights.values() for stack in own.values())
        size = len(next(stacks, range(self.loss.num_qvalue_nets)))
        return program.ensemble(weights, size, data, loop=self.loss.deactivate_vmap)

    def _with_action(self, data: TensorDict, action: Tensor | None) -> TensorDict:
        if action is None:
            return data
        if isinstance(self.action_key, str):
            return new_like(data, {**entries_of(data), self.action_key: action})
        return data.copy().set(self.action_key, action)
