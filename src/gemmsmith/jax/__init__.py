"""For JAX and Flax. Importing this module also lets a program run that another process exported."""

import jax as _jax

from gemmsmith.autodiff.jax import binding as _binding  # noqa: F401  An exported program needs its jobs.
from gemmsmith.autodiff.jax import custom_call as _custom_call
from gemmsmith.jax.dot import dot_general
from gemmsmith.jax.kernels import as_op

__all__ = ["EXPORT_CHECKS", "as_op", "dot_general"]

# For `jax.export.export(..., disabled_checks=EXPORT_CHECKS)`, which otherwise admits only JAX's own calls.
EXPORT_CHECKS = (_jax.export.DisabledSafetyCheck.custom_call(_custom_call.TARGET),)

_custom_call.register(is_gpu=False)
_custom_call.register(is_gpu=True)
