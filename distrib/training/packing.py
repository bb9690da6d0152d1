"""A step's tensors as one run of bytes, so that one copy moves them to the device or into a captured graph."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Tree = TypeVar("Tree")

# Compiled kernels count on it.
_ALIGNMENT = 16


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of nested dataclasses, dicts and tuples, with the function's result in place of each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_tensors(function, value) for name, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map_tensors(function, value) for value in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return dataclasses.replace(tree, **map_tensors(function, vars(tree)))
    return tree


def tensors_of(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


class Packing(Generic[Tree]):
    """For trees that are shaped like the template."""

    def __init__(self, template: Tree) -> None:
        self.template, self._tensors = template, tensors_of(template)
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in self._tensors]
        *self._starts, self.num_bytes = [0, *itertools.accumulate(sizes)]

    def fits(self, tree: Tree) -> bool:
        return [each.shape for each in tensors_of(tree)] == [each.shape for each in self._tensors]

    def pack(self, tree: Tree, num_steps: int, pinned: bool) -> Tensor:
        """[steps, bytes], from tensors that have the steps as a further first axis."""
        block = torch.empty((num_steps, self.num_bytes), dtype=torch.uint8, pin_memory=pinned)
        for view, tensor in zip(self._views(block), tensors_of(tree), strict=True):
            view.copy_(tensor)
        return block

    def unpack(self, packed: Tensor) -> Tree:
        """Views of one step's bytes."""
        views = iter(self._views(packed))
        return map_tensors(lambda _: next(views), self.template)

    def _views(self, block: Tensor) -> list[Tensor]:
        return [
            block[..., start : start + tensor.nbytes].view(tensor.dtype).view(block.shape[:-1] + tensor.shape)
            for start, tensor in zip(self._starts, self._tensors, strict=True)
        ]
