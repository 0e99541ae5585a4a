"""The disk cache gives back the right kernel or builds it again."""

import os
import stat
import subprocess
import sys
import warnings

import pytest

from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.core.errors import CompileError, UnavailableError
from gemmsmith.runtime import binaries, cache, nvrtc, serialise
from support.handwritten import axpy, tma_copy

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def builds(monkeypatch):
    """The architecture of each build. NVRTC is replaced by something quicker."""
    made = []

    def build(source, architecture):
        made.append(architecture)
        return nvrtc.Build(b"\ncubin\n" + source.encode(), "", 32, 24, ())

    monkeypatch.setattr(nvrtc, "build", build)
    return made


def obtain(key="axpy", build=axpy, target="sm_80", architecture="sm_80"):
    return binaries.obtain(key, build, target, architecture)


def python(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-W", "error", "-c", code], env=environment)


def test_a_signature_survives_json_with_its_variables_shared():
    original = tma_copy().signature
    copy = serialise.from_json(serialise.to_json(original))
    assert repr(copy) == repr(original)
    assert copy.tensor_maps[0].address is copy.tensors[0].address is copy.parameters[0]


@pytest.mark.parametrize("text", ["", "[]", '{"expressions":[],"signature":{"Popen":{}}}', '{"signature":1}'])
def test_other_json_is_not_a_signature(text):
    with pytest.raises(ValueError, match=r"signature|Expecting"):
        serialise.from_json(text)


def test_a_hit_does_not_build(builds):
    first, second = obtain(), obtain(build=pytest.fail)
    assert (second.cubin, second.symbol, second.spill_bytes) == (first.cubin, "axpy_kernel", 24)
    assert repr(second.signature) == repr(first.signature)


def test_everything_that_shapes_a_cubin_is_in_its_key(builds, monkeypatch):
    obtain(), obtain(key="other"), obtain(target="sm_86"), obtain(architecture="sm_86")
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    obtain()
    monkeypatch.setattr(binaries, "_package_digest", lambda: "edited")
    obtain()
    assert len(builds) == len(cache.entries()) == 6


def test_without_a_key_the_source_is_the_key(builds):
    for name in ("one", "two", "one"):
        assert obtain(None, lambda name=name: axpy(name=name)).cubin.endswith(
            print_kernel(axpy(name=name)).encode()
        )
    assert len(builds) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(builds, empty_cache, damage):
    cubin = obtain().cubin
    (path,) = empty_cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert obtain().cubin == obtain().cubin == cubin
    assert len(builds) == 2


def test_an_entry_under_another_name_is_ignored(empty_cache):
    cache.write("a", b"content")
    (empty_cache / "a.kernel").rename(empty_cache / "b.kernel")
    assert cache.read("b") is None


def test_a_hit_in_a_new_process_imports_no_compiler():
    obtain()
    code = (
        "import sys; from gemmsmith.runtime import binaries, card;"
        "assert binaries.obtain('axpy', None, 'sm_80', 'sm_80').cubin;"
        "assert 'gemmsmith.compiler' not in sys.modules"
    )
    assert python(code).wait() == 0


def test_eight_processes_race_on_an_empty_folder():
    code = (
        "from gemmsmith.runtime import cache\n"
        "for turn in range(100):\n"
        "    name = str(turn % 5)\n"
        "    cache.write(name, name.encode() * 50_000)\n"
        "    assert cache.read(name) == name.encode() * 50_000"
    )
    assert [process.wait() for process in [python(code) for _ in range(8)]] == [0] * 8
    assert sorted(entry.name for entry in cache.entries()) == list("01234")


def test_a_killed_writer_leaves_only_a_draft_that_ages_out(monkeypatch):
    cache.write("a", b"old")
    script = (
        "import os, pathlib; from gemmsmith.runtime import cache\n"
        "pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9); cache.write('a', b'new')"
    )
    assert python(script).wait() == -9
    assert (cache.read("a"), len(cache.entries())) == (b"old", 2)
    monkeypatch.setattr(cache, "LIMIT_BYTES", 0)
    cache.write("b", b"")
    assert not cache.entries()


def test_a_pickle_with_a_right_checksum_is_not_loaded(builds, tmp_path):
    name, mark = obtain().name, tmp_path / "loaded"
    payload = f"cos\nmkdir\n(V{mark}\ntR.".encode()
    for content in (payload, b"axpy\n0\n" + payload):
        cache.write(name, content)
        assert obtain().symbol
    assert (len(builds), mark.exists()) == (3, False)


def test_the_folder_is_private(empty_cache):
    cache.write("a", b"content")
    modes = [
        stat.S_IMODE(path.stat().st_mode)
        for path in (empty_cache.parent, empty_cache, *empty_cache.iterdir())
    ]
    assert modes == [0o700, 0o700, 0o600]
    (empty_cache / "a.kernel").chmod(0o666)
    assert cache.read("a") is None
    cache.write("a", b"content")
    assert cache.read("a") == b"content"
    empty_cache.chmod(0o777)
    assert cache.read("a") is None
    with pytest.warns(RuntimeWarning, match="another user can write"):
        cache.write("b", b"content")


@pytest.mark.parametrize("reason", ["Read-only file system", "No space left on device"])
def test_an_unwritable_folder_works_with_one_warning(builds, monkeypatch, reason):
    def refuse(*arguments):
        raise OSError(0, reason)

    monkeypatch.setattr(cache.Path, "replace", refuse)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert obtain().cubin == obtain("other").cubin
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert cache.entries() == []


def test_the_least_recently_used_entries_are_evicted(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 3500)
    for age, name in enumerate("abc"):
        cache.write(name, bytes(1000))
        os.utime(empty_cache / f"{name}.kernel", (age, age))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert sorted(entry.name for entry in cache.entries()) == ["a", "c", "d"]


def test_clearing_removes_only_kernels(empty_cache):
    assert cache.clear() == 0
    cache.write("a", b"content")
    (empty_cache / "notes.txt").touch()
    assert cache.clear() == 1
    assert [path.name for path in empty_cache.iterdir()] == ["notes.txt"]


def test_the_default_folder_without_platformdirs(monkeypatch, tmp_path):
    monkeypatch.delenv("GEMMSMITH_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    monkeypatch.setattr(cache, "_platformdirs", cache._platformdirs.__wrapped__)
    assert cache.folder() == tmp_path / "gemmsmith"


def test_nvrtc_failures_are_explained():
    with pytest.raises(CompileError, match="undefined"):
        nvrtc.build("int x = y;", "sm_80")
    with pytest.raises(UnavailableError, match="cannot build for sm_999"):
        nvrtc.build("", "sm_999")
