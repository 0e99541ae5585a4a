"""Which GPUs our kernels are known to be right on. On any other, the vendor goes first."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.targets import model_named
from gemmsmith.core.version import __version__
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.keys import device_key
from gemmsmith.runtime import cache
from gemmsmith.runtime.gpu import Gpu

# The generations that the test suite and the benchmarks have run on.
MEASURED_TARGETS = ("sm_90a",)


def is_known(gpu: Gpu) -> bool:
    """Whether it is of that generation, and of a model whose rates the estimates have."""
    return gpu.target.name in MEASURED_TARGETS and (model_named(gpu.name) is not None or gpu.simulated)


def is_trusted(gpu: Gpu | None) -> bool:
    try:
        if gpu is None or is_known(gpu):
            return True
        file, text = _mark(gpu)
        return file.read_bytes() == text
    except (UnavailableError, OSError):
        return False


def store_verdict(gpu: Gpu, *, passed: bool) -> None:
    """Remembers, or forgets, that the self-test passed with this version on this kind of GPU."""
    file, text = _mark(gpu)
    try:
        if passed:
            cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            file.parent.mkdir(mode=0o700, exist_ok=True)
            file.write_bytes(text)
        else:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise UnavailableError(
            f"the verdict cannot be kept in {file.parent} ({error.strerror or error}): set "
            "GEMMSMITH_CACHE_DIR to a writable folder of your own"
        ) from None
    store.announce_change()


def _mark(gpu: Gpu) -> tuple[Path, bytes]:
    """The file that says so, and its whole content: a part of it counts for nothing."""
    text = json.dumps({"passed": {"version": __version__, "device": device_key(gpu)}}).encode()
    return cache.folder() / "selftest" / f"{hashlib.sha256(text).hexdigest()[:16]}.json", text + b"\n"
