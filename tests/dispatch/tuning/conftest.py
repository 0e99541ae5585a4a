import pytest

from gemmsmith.dispatch.tuning import store
from support.tuning import Rig, use_empty_cache


@pytest.fixture(autouse=True)
def no_records(tmp_path, monkeypatch):
    use_empty_cache(tmp_path / "cache", monkeypatch)
    yield
    # Plans of a rigged algorithm must not serve another test.
    store.announce_change()


@pytest.fixture
def rig(monkeypatch):
    """Stands in for the CPU's algorithms and its clock."""
    return Rig().install(monkeypatch).keep_time(monkeypatch)
