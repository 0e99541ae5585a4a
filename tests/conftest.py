"""What every test shares: a private cache folder, quick property tests, and machines to run kernels on."""

from __future__ import annotations

import gc
import math
import os
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator

import pytest
from hypothesis import HealthCheck, settings

from support import machines, paths

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


def pytest_configure(config: pytest.Config) -> None:
    # JAX reads these once. Without the second it takes most of a card for itself.
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Workers of pytest-xdist inherit the variable, so they share the folder.
    if not os.environ.get("GEMMSMITH_CACHE_DIR"):
        folder = os.environ["GEMMSMITH_CACHE_DIR"] = tempfile.mkdtemp(prefix="gemmsmith-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--all", action="store_true", help="run every case of the tests that are marked `sweep`")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Without a card a sweep runs a fixed third of its cases, unless it is named or `--all` is given."""
    if config.option.all or config.option.keyword or any("::" in each for each in config.args):
        return
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("gpu"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    shuffled = (sorted(cases, key=lambda item: zlib.crc32(item.nodeid.encode())) for cases in sweeps.values())
    left_out = {item for cases in shuffled for item in cases[math.ceil(len(cases) / 3) :]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_logstart() -> None:
    # Frameworks and lowered kernels are millions of objects, which each collection would walk again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(30_000, 20, 20)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "machine" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("targets")
    names = machines.names_for(marker.args if marker else None)
    cases = [pytest.param(name, marks=[pytest.mark.gpu] if name in machines.CARDS else []) for name in names]
    metafunc.parametrize("machine", cases, indirect=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and machines.card_target() is None:
        pytest.skip("needs a GPU")


@pytest.fixture
def machine(request: pytest.FixtureRequest) -> Iterator[machines.Machine]:
    """Each simulated target and the card in turn. `@pytest.mark.targets(...)` keeps only some."""
    with machines.opened(request.param) as opened:
        yield opened


@pytest.fixture
def path(request: pytest.FixtureRequest) -> Iterator[paths.Path]:
    """Each way of running a product that `support.paths.on_paths` names."""
    with paths.opened(request.param) as opened:
        yield opened


@pytest.fixture
def routes_everything(monkeypatch: pytest.MonkeyPatch) -> None:
    """`accelerate` takes even the small products that PyTorch would do faster on the CPU."""
    pytest.importorskip("torch")
    monkeypatch.setattr("gemmsmith.torch.policy.is_routine", lambda *_: False)
    monkeypatch.setattr("gemmsmith.torch.policy._slower_on_cpu", lambda *_: None)
    monkeypatch.setattr("gemmsmith.torch.policy.is_worth_fusing", lambda *_: True)
