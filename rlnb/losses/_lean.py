"""What the four lean losses share: one batch, seen from its root and from "next"."""

from collections.abc import Iterable
from typing import Any

from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import TD0Estimator, TD1Estimator, TDLambdaEstimator

from rlnb._internals.containers import entries_of, new_like
from rlnb._internals.losses import children_of
from rlnb.losses._base import derived_class
from rlnb.losses._estimators import NonFunctionalEstimator
from rlnb.losses._loss import COUNTERPARTS
from rlnb.losses._networks import Network, RunRecurrent
from rlnb.losses._steps import Values
from rlnb.losses._weights import Weights
from rlnb.losses.recurrent import Layout, Sequences, Unrolled, run_rnn, weight_names

_ESTIMATORS = {TD0Estimator, TD1Estimator, TDLambdaEstimator}
_ESTIMATORS |= {derived_class(NonFunctionalEstimator, kind) for kind in _ESTIMATORS}


class NotLean(Exception):
    """This call is for the general path. It is raised before anything has been computed."""


def require(condition: object) -> None:
    if not condition:
        raise NotLean


class LeanUpdate:
    """One call of a loss on one batch. The constructor raises ``NotLean`` for what it can't do."""

    sequences: Sequences | None = None

    @classmethod
    def attempt(cls, method: str, loss: Any, batch: TensorDictBase) -> Any:
        """The result of ``method``, or ``NotImplemented`` to leave the call to the general path."""
        try:
            update = cls(loss, batch)
        except NotLean:
            return NotImplemented
        return getattr(update, method)()

    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        require(type(loss) in COUNTERPARTS.values())  # a subclass may have changed any step
        require(type(batch) is TensorDict and type(entries_of(batch).get("next")) is TensorDict)
        require(loss.vmap_randomness != "same")
        self.loss, self.keys = loss, loss.tensor_keys
        self.root, self.next = batch, entries_of(batch)["next"]

    def require_estimator(self, value_network: Any = None) -> None:
        self.estimator = estimator = self.loss.value_estimator
        require(type(estimator) in _ESTIMATORS and estimator.value_network is value_network)

    def require_independent(self, actor: Network, critic: Network) -> None:
        """TorchRL lets a critic read what the actor has written. Here it gets only the action."""
        require(set(actor.module.out_keys) & set(critic.module.in_keys) <= {self.keys.action})

    def find_sequences(self, *networks: Network) -> None:
        """Lays the batch out in sequences, if a network is recurrent."""
        recurrence = self.loss.recurrence
        if recurrence:
            require(all(network.steps is not None for network in networks))
            recurrence.action_key = self.keys.action
            self.sequences = recurrence.sequences(self.root)
            require(self.sequences is not None)

    def returns(self, next_value: Tensor) -> Tensor:
        """The target for each step, from the value of the state that follows it."""
        # An estimator that normalises rewards writes them back.
        batch = self.root.copy() if self.estimator.average_rewards else self.root
        return self.estimator.value_estimate(batch, next_value=next_value).squeeze(-1)

    def on_root(self, network: Network, weights: Weights) -> Any:
        """The outputs of one network on the current steps, by key."""
        return network.run(weights, self.root, self._root_rnn())

    def on_next(self, network: Network, weights: Weights, keys: Iterable[NestedKey]) -> Any:
        """The outputs of one network on the following steps. It has at least ``keys``."""
        data, rnn, unrolled = self._following(network, self.next)
        values = network.run(weights, data, rnn)
        if unrolled is None:
            return values
        return Values({key: unrolled.next(values[key]) for key in keys if key in values})

    def critics_on_root(
        self, critic: Network, weights: Weights, key: NestedKey, action: Tensor | None = None
    ) -> Tensor:
        """Each critic's output on the current steps, for the stored action or the given one."""
        data = self._with_action(self.root, action)
        return critic.run_ensemble(weights, self.loss.num_qvalue_nets, data, key, self._root_rnn())

    def critics_on_next(
        self, critic: Network, weights: Weights, key: NestedKey, action: Tensor | None = None
    ) -> Tensor:
        """Each critic's output on the following steps."""
        data, rnn, unrolled = self._following(critic, self._with_action(self.next, action))
        q = critic.run_ensemble(weights, self.loss.num_qvalue_nets, data, key, rnn)
        return q if unrolled is None else unrolled.next(q.movedim(0, -1)).movedim(-1, 0)

    def _with_action(self, data: TensorDict, action: Tensor | None) -> TensorDict:
        if action is None:
            return data
        if isinstance(self.keys.action, str):
            return new_like(data, {**entries_of(data), self.keys.action: action})
        return data.copy().set(self.keys.action, action)

    def _root_rnn(self) -> RunRecurrent | None:
        return None if self.sequences is None else self._rnn(self.sequences.root)

    def _following(self, network: Network, data: TensorDict) -> tuple[Any, Any, Unrolled | None]:
        """The input for "next". Without stored states it is o₀…o_T, the whole history."""
        if self.sequences is None or not network.recurrent:
            return data, None, None
        unrolled = self.sequences.unrolled(network.whole)
        if unrolled is None:
            return data, self._rnn(self.sequences.next, "next"), None
        joined = Values()
        for key in network.data_keys():
            following = data.get(key, None)
            if following is not None:
                # No RNN reads the action, and the output at o₀ is dropped: any action will do.
                first = following if key == self.keys.action else self.root.get(key, following)
                joined[key] = unrolled.join(first, following)
        return joined, self._rnn(unrolled.layout), unrolled

    def _rnn(self, layout: Layout, *under: str) -> RunRecurrent:
        sequences: Any = self.sequences

        def run(module: Any, weights: Weights, x: Tensor) -> Tensor:
            names = (name.split(".") for name in weight_names(module))
            tensors = [weights[children_of(module)[core]][name] for core, name in names]
            return run_rnn(module, tensors, x, layout, sequences.state(module, *under))

        return run
