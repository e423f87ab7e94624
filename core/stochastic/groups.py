"""Arranges the parameters in groups, each of which is updated as one batch of matrices."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from trsolver.backend import Array, Namespace
from trsolver.stochastic.primitives import get_primitives

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """Parameters of one shape, stacked, or all parameters of rank 0 or 1, concatenated."""

    indices: tuple[int, ...]
    shapes: tuple[Shape, ...]
    stack_shape: tuple[int, int, int]  # matrix count, row count, column count
    is_vector: bool
    is_transposed: bool = False  # the outputs are the columns


@dataclass(frozen=True)
class GroupLayout:
    """Static and hashable, so that it can be a constant of compiled code."""

    groups: tuple[Group, ...]
    shapes: tuple[Shape, ...]


def group_parameters(
    shapes: Sequence[Shape], output_axes: Sequence[int], max_group_size: float
) -> GroupLayout:
    """Group the parameters by shape.

    :param output_axes: for each parameter, 0 if its outputs are on the first axis, as in OIHW
        kernels, or -1 if they are on the last, as in HWIO.
    :param max_group_size: the most weights in one stack. A larger parameter is a stack of its
        own, so 1 disables stacking. The value does not change the update beyond rounding.
    """
    members: dict[tuple[Shape, int], list[int]] = defaultdict(list)
    vectors: list[int] = []
    groups = []
    for index, (shape, axis) in enumerate(zip(shapes, output_axes, strict=True)):
        is_matrix = len(shape) > 1 and math.prod(shape) > 0
        (members[shape, axis] if is_matrix else vectors).append(index)
    for (shape, axis), indices in members.items():
        size, output_count = math.prod(shape), _count_outputs(shape, axis)
        fan_in = size // output_count
        sides = (output_count, fan_in) if axis == 0 else (fan_in, output_count)
        for part in batched(indices, int(min(max(max_group_size / size, 1), len(indices)))):
            groups.append(Group(part, (shape,) * len(part), (len(part), *sides), False, axis != 0))
    vector_shapes = tuple(shapes[index] for index in vectors)
    if vectors:
        length = sum(map(math.prod, vector_shapes))
        groups.append(Group(tuple(vectors), vector_shapes, (1, 1, length), True))
    return GroupLayout(tuple(groups), tuple(shapes))


def gather_group(xp: Namespace, group: Group, arrays: Sequence[Array]) -> Array:
    """The group's members among `arrays`, in its `stack_shape`. The result may be a view."""
    members = [arrays[index] for index in group.indices]
    if len(members) == 1:
        return xp.reshape(members[0], group.stack_shape)
    joined = get_primitives(xp).join(members) if group.is_vector else xp.stack(members)
    return xp.reshape(joined, group.stack_shape)


def gather_groups(xp: Namespace, layout: GroupLayout, arrays: Sequence[Array]) -> list[Array]:
    return [gather_group(xp, group, arrays) for group in layout.groups]


def scatter_groups(xp: Namespace, layout: GroupLayout, stacks: Sequence[Array]) -> list[Array]:
    """The inverse of `gather_groups`: one array for each parameter."""
    arrays: dict[int, Array] = {}
    for group, stack in zip(layout.groups, stacks, strict=True):
        if len(group.indices) == 1:
            members = [xp.reshape(stack, group.shapes[0])]
        elif group.is_vector:
            members = get_primitives(xp).split(xp.reshape(stack, (-1,)), group.shapes)
        else:
            members = xp.unstack(xp.reshape(stack, (len(group.indices), *group.shapes[0])))
        arrays.update(zip(group.indices, members, strict=True))
    return [arrays[index] for index in range(len(arrays))]


def _count_outputs(shape: Shape, axis: int) -> int:
    """An outer axis of length 1, as in a position embedding of [1, T, D], is only broadcast."""
    while len(shape) > 2 and shape[axis] == 1:
        shape = shape[1:] if axis == 0 else shape[:-1]
    return shape[axis]
