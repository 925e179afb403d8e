"""Plans for specs that hold other specs, and for non-tensor data."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict
from torch import Tensor
from torchrl.data import Choice, Composite, NonTensor, Stacked, StackedComposite, TensorSpec

from rlnb._internals.containers import new_tensordict
from rlnb._internals.specs import choices_of, dim_names_of, members_of, specs_of
from rlnb.specs._errors import SpecError
from rlnb.specs._noise import integers
from rlnb.specs._plan import DrawPlan, Generator, Shape, concrete, plan_for, plans

__all__ = ["ChoicePlan", "CompositePlan", "NonTensorPlan", "StackPlan", "stack_values"]


class _Container(DrawPlan):
    """Holds a plan for each part, under the key or the index that an error should name."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self.seen = list(self.current_parts())
        self.parts: dict[Any, DrawPlan] = {}
        try:
            for key, part in self.seen:
                if part is not None:
                    self.parts[key] = self.plan_part(part)
        except SpecError as error:
            error.within(key)
            raise

    plan_part = staticmethod(plan_for)

    def current_parts(self) -> Iterable[tuple[Any, Any]]:
        raise NotImplementedError

    def is_current(self) -> bool:
        now = list(self.current_parts())
        if len(now) != len(self.seen):
            return False
        for (key, part), (seen_key, seen_part) in zip(now, self.seen, strict=True):
            if part is not seen_part or key != seen_key:
                return False
        return all(plan.is_current() for plan in self.parts.values())

    def draw_parts(self, shape: Shape, generator: Generator) -> dict[Any, Any]:
        values = {}
        try:
            for key, plan in self.parts.items():
                values[key] = plan.draw(shape, generator)
        except SpecError as error:
            error.within(key)
            raise
        return values


@plans(Composite)
class CompositePlan(_Container):
    """Draws each entry, and builds the TensorDict without checking what is right by design."""

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self.layout = self.current_layout()
        shape, self.device, self.names, self.data_cls = self.layout
        self.size = tuple(concrete(shape))
        self.regular = (
            self.names is None
            and self.data_cls in (None, TensorDict)
            and all(plan.regular for plan in self.parts.values())
        )

    def current_parts(self) -> Iterable[tuple[Any, Any]]:
        return specs_of(self.spec).items()

    def current_layout(self) -> tuple[Any, ...]:
        spec = self.spec
        return spec.shape, spec.device, dim_names_of(spec), spec.data_cls

    def is_current(self) -> bool:
        return self.current_layout() == self.layout and super().is_current()

    def draw(self, shape: Shape, generator: Generator) -> Any:
        entries = self.draw_parts(shape, generator)
        batch_size = torch.Size(shape + self.size)
        if self.regular:
            return new_tensordict(entries, batch_size, self.device)
        value = (self.data_cls or TensorDict).from_dict(
            entries, batch_size=batch_size, device=self.device
        )
        if self.names is not None:
            value.names = [None] * len(shape) + self.names
        return value


def stack_values(values: Sequence[Any], dim: int) -> Any:
    """Stack densely where the values agree, and lazily or as a nested tensor where they do not."""
    first = values[0]
    if isinstance(first, (NonTensorData, NonTensorStack)):
        return NonTensorStack(*values, stack_dim=dim)
    if not isinstance(first, Tensor):
        return LazyStackedTensorDict.maybe_dense_stack(list(values), dim)
    if not any(value.is_nested for value in values):
        if all(value.shape == first.shape for value in values):
            return torch.stack(list(values), dim)
        if dim == 0:
            return torch.nested.nested_tensor(list(values))
    raise SpecError(
        "Tensors of different shapes can be stacked along their first dimension only. "
        "Put each member in a Composite and stack those."
    )


@plans(Stacked, StackedComposite)
class StackPlan(_Container):
    """Draws the whole batch from each member, and stacks the members behind ``shape``."""

    def current_parts(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(members_of(self.spec))

    def draw(self, shape: Shape, generator: Generator) -> Any:
        members = list(self.draw_parts(shape, generator).values())
        return stack_values(members, len(shape) + self.spec.dim)


@plans(NonTensor)
class NonTensorPlan(DrawPlan):
    """The spec's example, once for each sample."""

    def draw(self, shape: Shape, generator: Generator) -> Any:
        spec = self.spec
        size = (*shape, *concrete(spec.shape))
        # Outside the feature dimensions each position is an object that can be set on its own.
        stacked = 0 if spec.batched or 0 in size else len(size[: -spec.feature_dims])

        def build(dim: int) -> Any:
            if dim == stacked:
                return NonTensorData(spec.example_data, batch_size=size[dim:], device=spec.device)
            return NonTensorStack(*[build(dim + 1) for _ in range(size[dim])], stack_dim=0)

        return build(0)


class _ConstantPlan(DrawPlan):
    """A choice that is a non-tensor value, and no spec."""

    def draw(self, shape: Shape, generator: Generator) -> Any:
        return self.spec.expand(*shape, *self.spec.shape) if shape else self.spec.copy()


@plans(Choice)
class ChoicePlan(_Container):
    """Picks a choice for each sample, then draws once from each choice for all that picked it."""

    @staticmethod
    def plan_part(part: Any) -> DrawPlan:
        return plan_for(part) if isinstance(part, TensorSpec) else _ConstantPlan(part)

    def current_parts(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(choices_of(self.spec))

    def draw(self, shape: Shape, generator: Generator) -> Any:
        count = math.prod(shape)
        if not count:
            return self.parts[0].draw(shape, generator)
        device = None if generator is None else generator.device
        picks = integers(len(self.parts), (count,), device, generator)
        if not shape:
            return self.parts[int(picks)].draw((), generator)
        counts = picks.bincount().tolist()
        groups = [self.parts[i].draw((n,), generator) for i, n in enumerate(counts) if n]
        # The groups hold the samples sorted by choice; `places` says where each sample went.
        places = torch.empty_like(picks)
        places[picks.argsort(stable=True)] = torch.arange(count, device=device)
        layouts = [_layout(group) for group in groups]
        if layouts[0] is not None and layouts.count(layouts[0]) == len(layouts):
            return torch.cat(groups)[places.view(shape)]
        samples = [sample for group in groups for sample in group.unbind(0)]
        values = [samples[place] for place in places.tolist()]
        for size in reversed(shape):
            values = [stack_values(values[i : i + size], 0) for i in range(0, len(values), size)]
        return values[0]


def _layout(batch: Any) -> Any:
    """What two batches must share to be concatenated, or None if this one cannot be."""
    if isinstance(batch, Tensor):
        return batch.shape[1:], batch.dtype
    if type(batch) is not TensorDict:
        return None
    layouts = {key: _layout(value) for key, value in batch.items()}
    return None if None in layouts.values() else (batch.shape[1:], layouts)
