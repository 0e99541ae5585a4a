"""The algorithms of each family: `cpu`, `cublas` and `tile`. The other modules serve more than one."""

from __future__ import annotations

import importlib
from typing import Any, Literal

from gemmsmith.runtime.protocols import Gpu


def passes_for(topic: Literal["outputs", "quantized", "routing", "softmax"], gpu: Gpu | None) -> Any:
    """The module with a topic's steps for that device. `cpu` and `tile` each have one, with the same names.

    It is imported on first use, so that neither kind of device loads the other's code.
    """
    return importlib.import_module(f"gemmsmith.backends.{'cpu' if gpu is None else 'tile'}.{topic}")
