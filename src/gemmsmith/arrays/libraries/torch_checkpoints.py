"""Makes `torch.utils.checkpoint` run a function again in the state of its first run.

A backward pass runs after the `with` blocks of the forward pass have ended, and for a GPU on another thread.
PyTorch brings back its own autocast and random state, but has no hook for that of others. So importing this
module puts a descriptor on the attribute in which each kind of checkpoint keeps its function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gemmsmith.arrays.libraries.torch_internals import checkpoint_slots
from gemmsmith.runtime.gpu import setting, using

# Makes a block in which some state is as it once was.
Restorer = Callable[[], AbstractContextManager[Any]]

_savers: list[Callable[[], Restorer]] = [lambda: functools.partial(using, setting())]


def preserve(save: Callable[[], Restorer]) -> None:
    """Each checkpoint calls `save` as it starts, and recomputes inside the block that this gave."""
    _savers.append(save)


class _Recomputation:
    def __init__(self, function: Callable[..., Any], restorers: Sequence[Restorer]) -> None:
        self._function, self._restorers = function, restorers

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        first, *others = self._restorers
        with first():
            function = _Recomputation(self._function, others) if others else self._function
            return function(*arguments, **keywords)


class _Slot:
    def __init__(self, name: str) -> None:
        self._name = name
        # The first product of tensors imports this module, perhaps inside a checkpoint that has started.
        self._first_state = [save() for save in _savers]

    def __set__(self, checkpoint: Any, function: Callable[..., Any]) -> None:
        vars(checkpoint)[self._name] = _Recomputation(function, [save() for save in _savers])

    def __get__(self, checkpoint: Any, owner: type) -> Any:
        if checkpoint is None:
            return self
        function = vars(checkpoint)[self._name]
        return (
            function if isinstance(function, _Recomputation) else _Recomputation(function, self._first_state)
        )


for _owner, _name in checkpoint_slots():
    setattr(_owner, _name, _Slot(_name))
