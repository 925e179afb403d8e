"""Converting a loss or a value estimator that has been built already."""

from typing import Any, TypeVar

from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from rlnb.losses._base import derived_class
from rlnb.losses._estimators import convert_estimator
from rlnb.losses._loss import COUNTERPARTS, NonFunctionalLoss

Loss = TypeVar("Loss")


def non_functional(loss: Loss) -> Loss:
    """Makes a TorchRL loss or value estimator call its networks without vmap, and returns it.

    The object is converted in place: its class changes to a subclass, and nothing else. It keeps
    its parameters and its state dict, so an optimizer or a target updater built earlier goes on
    working. Fused ``nn.LSTM`` and ``nn.GRU`` kernels, which vmap cannot run, then work in it.
    """
    if isinstance(loss, ValueEstimatorBase):
        return convert_estimator(loss)
    if not isinstance(loss, LossModule):
        raise TypeError(
            f"non_functional converts a TorchRL LossModule or value estimator, not {_name(loss)}. "
            "Pass the loss object itself."
        )
    if not isinstance(loss, NonFunctionalLoss):
        loss.__class__ = _non_functional_class(type(loss))
        loss.may_be_loaded = True
        loss.finish_conversion()
    loss.use_vmap(False)
    return loss


def _non_functional_class(cls: type) -> type:
    if cls in COUNTERPARTS:
        return COUNTERPARTS[cls]
    for base in cls.__mro__:
        if base in COUNTERPARTS:  # a subclass goes on top, as if it had inherited from rlnb's
            return derived_class(cls, COUNTERPARTS[base])
    return derived_class(NonFunctionalLoss, cls)


def _name(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
