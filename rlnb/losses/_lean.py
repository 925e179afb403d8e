"""What the four lean losses share: one batch, seen from its root and from "next"."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from tensordict.nn import skip_existing
from torch import Tensor
from torchrl.objectives import DiscreteSACLoss, DQNLoss, SACLoss, TD3Loss
from torchrl.objectives.value import TD0Estimator, TD1Estimator, TDLambdaEstimator

from rlnb._internals.containers import entries_of, new_like
from rlnb._internals.modules import children_of
from rlnb.losses._base import derived_class
from rlnb.losses._batches import find
from rlnb.losses._estimators import NonFunctionalEstimator
from rlnb.losses._loss import COUNTERPARTS
from rlnb.losses._networks import Network, RunRecurrent
from rlnb.losses._steps import Values
from rlnb.losses._weights import Weights
from rlnb.losses.recurrent import Layout, Sequences, Unrolled, run_rnn, weight_names

# For each estimator that is understood, converted or not, TorchRL's own class.
_ESTIMATORS = {kind: kind for kind in (TD0Estimator, TD1Estimator, TDLambdaEstimator)}
_ESTIMATORS |= {derived_class(NonFunctionalEstimator, kind): kind for kind in _ESTIMATORS}

# A lean update does the work of these methods without calling them.
_BYPASSED = tuple(
    name
    for kind in (DQNLoss, DiscreteSACLoss, SACLoss, TD3Loss)
    for name, value in vars(kind).items()
    if inspect.isfunction(value) and name != "forward" and ("loss" in name or "target" in name)
)


class NotLean(Exception):
    """This call is for the general path. It is raised before anything has been computed."""


def require(condition: object) -> None:
    if not condition:
        raise NotLean


def _attempt(kind: type["LeanUpdate"], method: str, loss: Any, batch: TensorDictBase) -> Any:
    try:
        update = kind(loss, batch)
    except NotLean:
        if method != "actor_loss" and type(batch) is TensorDict and "next" not in batch:
            raise KeyError(
                f"The batch has {list(batch.keys())} but no 'next'. Pass whole transitions, as a "
                "collector yields them."
            ) from None
        return NotImplemented
    return getattr(update, method)()


_attempt_uncompiled = torch.compiler.disable(_attempt)


class LeanUpdate:
    """One call of a loss on one batch. The constructor raises ``NotLean`` for what it can't do."""

    sequences: Sequences | None = None

    @classmethod
    def attempt(cls, method: str, loss: Any, batch: TensorDictBase) -> Any:
        """The result of ``method``, or ``NotImplemented`` to leave the call to the general path."""
        if loss.recurrence and torch.compiler.is_compiling():
            # Where episodes end decides every shape, so there would be only scraps to compile.
            return _attempt_uncompiled(cls, method, loss, batch)
        return _attempt(cls, method, loss, batch)

    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        require(type(loss) in COUNTERPARTS.values())  # a subclass may have changed any step
        own = vars(loss)
        require(not any(name in own for name in _BYPASSED))  # and so may an assignment
        require(type(batch) is TensorDict and type(entries_of(batch).get("next")) is TensorDict)
        require(loss.vmap_randomness != "same" and not skip_existing())
        self.loss, self.keys = loss, loss.tensor_keys
        require(isinstance(self.keys.action, str | tuple))  # a list names the parts of an action
        self.action_key = unravel_key(self.keys.action)
        self.root, self.next = batch, entries_of(batch)["next"]

    def require_estimator(self, value_network: Any = None) -> None:
        self.estimator = estimator = self.loss.value_estimator
        require(type(estimator) in _ESTIMATORS and estimator.value_network is value_network)

    def require_independent(self, actor: Network, critic: Network) -> None:
        """TorchRL lets a critic read what the actor has written. Here it gets only the action."""
        require(set(actor.module.out_keys) & set(critic.module.in_keys) <= {self.action_key})

    def find_sequences(self, *networks: Network) -> None:
        """Lays the batch out in sequences, if a network is recurrent."""
        recurrence = self.loss.recurrence
        if recurrence:
            require(not any(network.opaque for network in networks))
            recurrence.action_key = self.action_key
            self.sequences = recurrence.sequences(self.root)
            require(self.sequences is not None)

    def returns(self, next_value: Tensor) -> Tensor:
        """The target for each step, from the value of the state that follows it."""
        estimator, kind = self.estimator, _ESTIMATORS[type(self.estimator)]
        keys, gamma = estimator.tensor_keys, estimator.gamma
        reward, terminated = find(self.next, keys.reward), find(self.next, keys.terminated)
        if reward is None:
            raise KeyError(
                f"The batch lacks {('next', keys.reward)}. Add it, or rename it with set_keys."
            )
        if (
            kind is TD0Estimator
            and not estimator.average_rewards
            and find(self.root, keys.steps_to_next_obs) is None
            and type(reward) is type(terminated) is Tensor
            and next_value.shape == reward.shape == terminated.shape
            and next_value.dtype == reward.dtype == gamma.dtype
            and terminated.dtype is torch.bool
        ):
            return torch.addcmul(reward, next_value, gamma * ~terminated).squeeze(-1)
        # An estimator that normalises rewards writes them back.
        batch = self.root.copy() if estimator.average_rewards else self.root
        return kind.value_estimate(estimator, batch, next_value=next_value).squeeze(-1)

    def on_root(self, network: Network, weights: Weights, only: NestedKey | None = None) -> Any:
        """The outputs of one network on the current steps, by key."""
        return network.run(weights, self.root, self._root_rnn(), only=only)

    def on_next(self, network: Network, weights: Weights, keys: Iterable[NestedKey]) -> Any:
        """The outputs of one network on the following steps. It has at least ``keys``."""
        data, rnn, unrolled = self._following(network, self.next)
        values = network.run(weights, data, rnn)
        if unrolled is None:
            return values
        keys = map(unravel_key, keys)
        return Values({key: unrolled.next(values[key]) for key in keys if key in values})

    def on_both(
        self, network: Network, weights: Weights, keys: Iterable[NestedKey]
    ) -> tuple[Values, Values] | None:
        """``on_root`` and ``on_next`` from one pass over o₀…o_T, if that gives the same."""
        if self.sequences is None or not network.recurrent:
            return None
        unrolled = self.sequences.unrolled(network.whole)
        if unrolled is None or not network.is_repeatable():
            return None
        joined = Values()
        for key in network.data_keys:
            root, following = self.root.get(key, None), self.next.get(key, None)
            if root is None or following is None or not unrolled.continuous(root, following):
                return None
            joined[key] = unrolled.join(root, following)
        values = network.run(weights, joined, self._rnn(unrolled.layout))
        found = {key: values[key] for key in map(unravel_key, keys) if key in values}
        return (
            Values({key: unrolled.root(value) for key, value in found.items()}),
            Values({key: unrolled.next(value.detach()) for key, value in found.items()}),
        )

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
        if isinstance(self.action_key, str):
            return new_like(data, {**entries_of(data), self.action_key: action})
        return data.copy().set(self.action_key, action)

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
        for key in network.data_keys:
            following = data.get(key, None)
            if following is not None:
                # No RNN reads the action, and the output at o₀ is dropped: any action will do.
                first = following if key == self.action_key else self.root.get(key, following)
                joined[key] = unrolled.join(first, following)
        return joined, self._rnn(unrolled.layout), unrolled

    def _rnn(self, layout: Layout, *under: str) -> RunRecurrent:
        sequences: Any = self.sequences

        def run(module: Any, weights: Weights, x: Tensor) -> Tensor:
            names = (name.split(".") for name in weight_names(module))
            tensors = [weights[children_of(module)[core]][name] for core, name in names]
            return run_rnn(module, tensors, x, layout, sequences.state(module, *under))

        return run
