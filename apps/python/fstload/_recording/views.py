"""Where in a checkpoint's tensor the elements of some other tensor come from."""

from collections.abc import Sequence
from typing import NamedTuple


class View(NamedTuple):
    """As the arguments of torch.as_strided."""

    offset: int
    shape: Sequence[int]
    strides: Sequence[int]


class _Axis(NamedTuple):
    step: int  # in the clone
    size: int
    stride: int  # in the original


def through_clone(original: View, steps: Sequence[int], view: View) -> View | None:
    """The view of the checkpoint's tensor that equals `view` of a clone, or None if no strides can say it.

    The clone holds `original` densely, with `steps` as its strides. A dimension of `view` that runs over
    several of the clone's is split, so the result may have more dimensions.
    """
    axes = sorted(
        (_Axis(*each) for each in zip(steps, original.shape, original.strides, strict=True) if each[1] > 1),
        reverse=True,
    )
    # An offset in the clone is a number with a digit for each axis. While no digit carries over into the
    # next, offsets in the original follow from it linearly.
    digits = {axis: view.offset // axis.step % axis.size for axis in axes}
    offset = original.offset + sum(digit * axis.stride for axis, digit in digits.items())
    shape: list[int] = []
    strides: list[int] = []
    for size, step in zip(reversed(view.shape), reversed(view.strides), strict=True):
        if size == 1 or step == 0:
            shape.append(size)
            strides.append(0)
            continue
        while size > 1:
            axis = next(axis for axis in axes if axis.step <= step)
            leap = step // axis.step
            run = size if (size - 1) * leap < axis.size else axis.size // leap
            digits[axis] += (run - 1) * leap
            if step % axis.step or run < 2 or size % run or digits[axis] >= axis.size:
                return None
            shape.append(run)
            strides.append(leap * axis.stride)
            size, step = size // run, step * run
    return View(offset, shape[::-1], strides[::-1])
