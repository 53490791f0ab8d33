"""Refusing to change the stacks while something else in the checkpoint keeps their old row order."""

from __future__ import annotations

from collections.abc import Sequence

from embedckpt.common.errors import RequestError, quoted
from embedckpt.conventions.jax.finding import undescribed_error
from embedckpt.conventions.jax.former import Former
from embedckpt.conventions.jax.variables import Variable, find_variables, is_optimizer_state
from embedckpt.formats.base import Tensor
from embedckpt.formats.orbax import tree
from embedckpt.layout.placement import Placement


def refuse_stranded(former: Former, placement: Placement, unmoved: Sequence[Tensor]) -> None:
    """`unmoved` are the origin's tensors whose rows stay where they are."""
    before = former.placement
    if former.blueprint is None or (before.num_shards, before.stacks) == (placement.num_shards, placement.stacks):
        return
    keys = {tensor.key for tensor in unmoved}
    for variable in find_variables(former.blueprint.contents):
        if variable.slots is not None and variable.table.key in keys - former.variables.keys():
            raise undescribed_error(variable)
    kept = set(placement.stacks) if before.num_shards == placement.num_shards else set()
    moved = {stack.name for stack in before.stacks if stack not in kept}
    for variable in former.variables.values():
        if not moved.isdisjoint([variable.name, variable.layer.qualify(variable.name)]):
            _refuse_state_of(variable, unmoved)


def _refuse_state_of(variable: Variable, unmoved: Sequence[Tensor]) -> None:
    """State has a row for each of the stack's and its name, or else its shape and no dense weight to belong to."""
    shapes, rows = (variable.table.shape, variable.matrix_shape), variable.table.shape[:-1]
    alike = [tensor for tensor in unmoved if tensor.shape in shapes]
    has_weight = any(not is_optimizer_state(t) and tree.item_of(t) == variable.layer.item for t in alike)
    named = [t for t in unmoved if t.shape[: len(rows)] == rows and variable.name in (tree.path_of(t) or ())]
    for tensor in named + ([] if has_weight else [tensor for tensor in alike if is_optimizer_state(tensor)]):
        raise RequestError(
            f"tensor {quoted(tensor.key)} seems to be state of stack {quoted(variable.name)}, "
            "whose rows would move without it",
            tensor=tensor.key,
            found=f"{list(tensor.shape)}, beside {list(variable.table.shape)} in {quoted(variable.table.key)}",
            remedy="leave out the other tensors with --tables-only, or take them from --like",
        )
