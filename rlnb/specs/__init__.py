"""Drawing random values from TorchRL's specs, and converting values between their encodings."""

from rlnb.specs._convert import to_categorical, to_numpy, to_one_hot
from rlnb.specs._sampler import Sampler, rand, sampler

__all__ = ["Sampler", "rand", "sampler", "to_categorical", "to_numpy", "to_one_hot"]
