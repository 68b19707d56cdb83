"""Where the elements of a tensor lie in a product's result, after any views of it.

A frame is to the result's coordinates what strides are to memory. It lets an epilogue follow a product into heads.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from warploom.torch._compile.inductor import hint, same
from warploom.torch._compile.terms import Term, term

COORDINATES = ("batch", "row", "column")


class Axis(NamedTuple):
    """One axis of a tensor. Each step along it adds `step` to the result's `coordinate`."""

    #: `None` for an axis of one element.
    coordinate: str | None
    size: Any
    step: Any

    def place(self, extent: Any) -> Term | None:
        """An element's index along this axis, if constants can say it. `extent` is that of its coordinate."""
        is_outermost = same(self.size * self.step, extent)
        if not isinstance(self.step, int) or not (is_outermost or isinstance(self.size, int)):
            return None
        place = term(str(self.coordinate))
        place = place if self.step == 1 else term("{} // {}", place, self.step)
        return place if is_outermost else term("{} % {}", place, self.size)


UNIT = Axis(None, 1, 1)


class Frame(NamedTuple):
    axes: tuple[Axis, ...]
    #: If the tensor has only half of the columns, how far each is from its partner in the other half. Else 0.
    gap: int = 0

    @staticmethod
    def of_result(shape: Sequence[Any]) -> "Frame":
        pairs = zip(COORDINATES[-len(shape) :], shape, strict=True)
        return Frame(tuple(UNIT if same(size, 1) else Axis(name, size, 1) for name, size in pairs))

    def matches(self, other: "Frame") -> bool:
        if self.gap != other.gap or [x.coordinate for x in self.axes] != [x.coordinate for x in other.axes]:
            return False
        return same([x[1:] for x in self.axes], [x[1:] for x in other.axes])

    def along(self, coordinate: str | None) -> list[int]:
        """The axes that move along `coordinate`, outermost first."""
        found = [at for at, axis in enumerate(self.axes) if axis.coordinate == coordinate]
        return sorted(found, key=lambda at: -hint(self.axes[at].step))

    def extent(self, coordinate: str) -> Any:
        """How many values of `coordinate` the tensor has."""
        return math.prod(self.axes[at].size for at in self.along(coordinate))

    @property
    def order(self) -> list[int]:
        """The axes of more than one element, in the order of the result's memory."""
        return [at for coordinate in COORDINATES for at in self.along(coordinate)]

    @property
    def is_in_order(self) -> bool:
        return self.order == sorted(self.order)

    def permuted(self, order: Sequence[int]) -> "Frame":
        return Frame(tuple(self.axes[at] for at in order), self.gap)

    def runs(self) -> list[Axis]:
        """The axes of more than one element, with neighbours joined wherever one continues the other."""
        runs: list[Axis] = []
        for axis in self.axes:
            if runs and runs[-1].coordinate == axis.coordinate and same(runs[-1].step, axis.size * axis.step):
                runs[-1] = axis._replace(size=runs[-1].size * axis.size)
            elif axis.coordinate:
                runs.append(axis)
        return runs

    def reshaped(self, shape: Sequence[Any]) -> "Frame | None":
        """The frame of a reshape, or `None` if one of its axes would mix coordinates."""
        runs, axes, used = self.runs(), [], 1
        for size in reversed(shape):
            if same(size, 1):
                axes.append(UNIT)
                continue
            if not runs:
                return None
            axes.append(Axis(runs[-1].coordinate, size, runs[-1].step * used))
            used *= size
            if same(used, runs[-1].size):
                runs, used = runs[:-1], 1
        return None if runs else Frame(tuple(reversed(axes)), self.gap)

    def broadcast_from(self, shape: Sequence[Any]) -> "Frame | None":
        """The frame of a tensor of `shape` that is broadcast to this one."""
        pairs = [*zip(self.axes[len(self.axes) - len(shape) :], shape, strict=True)]
        if not all(same(size, 1) or same(size, axis.size) for axis, size in pairs):
            return None
        return Frame(tuple(UNIT if same(size, 1) else axis for axis, size in pairs), self.gap)

    def halved(self, at: int) -> "Frame | None":
        """The frame of either half of the axis `at`."""
        coordinate, size, step = self.axes[at]
        if self.gap or coordinate != "column" or not isinstance(size * step, int) or size == 2:
            return None
        return self._resized(at, size // 2, gap=size // 2 * step)

    def doubled(self, at: int) -> "Frame | None":
        """The frame of two halves that are concatenated along the axis `at`, if that makes them whole again."""
        coordinate, size, step = self.axes[at]
        return (
            self._resized(at, 2 * size, gap=0)
            if coordinate == "column" and same(size * step, self.gap)
            else None
        )

    def _resized(self, at: int, size: int, gap: int) -> "Frame":
        return Frame((*self.axes[:at], self.axes[at]._replace(size=size), *self.axes[at + 1 :]), gap)
