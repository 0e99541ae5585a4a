"""How plans of every kind are copied, and which of them can be pickled."""

from __future__ import annotations

import copy
from typing import Any, Self

from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.runtime.gpu import Setting


class CopyablePlan:
    """Copies share what has been planned. A deep one has its own defaults, which may be arrays."""

    _setting: Setting | None
    _stream: Any
    _defaults: dict[str, Any]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        twin = self.__copy__()
        twin._defaults = copy.deepcopy(self._defaults, copies)
        return twin

    def _check_picklable(self) -> None:
        if self._stream is not None or (self._setting and self._setting.simulation):
            raise ArgumentTypeError(
                "a plan that was made with a stream or under gs.simulate cannot be pickled, since those "
                "exist only in this process"
            )
