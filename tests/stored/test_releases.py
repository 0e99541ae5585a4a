"""What each release stored still opens, and means the same."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.dispatch.tuning import keys, store
from gemmsmith.dispatch.tuning.respelling import respelt
from support import stored
from support.stored import ENDS, A, B, C
from support.tuning import use_empty_cache

RELEASES = [path for path in Path(__file__).parent.iterdir() if (path / "records.jsonl").exists()]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)

X, Y, Z = (each.astype(np.float64) for each in (A, B, C))
OUTER = np.stack([X[:2].T @ Y[:2], X[2:5].T @ Y[2:5]])
PLANNED_RESULTS = {
    "bare": X @ Y,
    "scaled": 2 * X @ Y + 3 * Z,
    "fused": np.maximum(2 * X @ Y + Z[0], 0),
    "function": np.maximum(X @ Y, 1.5),
    "structured": np.triu(X) @ Y,
    "gram": -X @ X.T,
    "ragged": np.vstack([X[:2] @ Y + 1, X[2:5] @ Z + 1, np.zeros(6)]),
    "ragged outer": 3 * OUTER,
    "list": np.maximum(np.vstack([2 * X @ Y, 3 * Y[:2] @ Z]), 0),
}


@pytest.mark.parametrize("name", stored.TUNED)
def test_a_tuning_record_still_decides(release, name, tmp_path, monkeypatch):
    use_empty_cache(tmp_path, monkeypatch)
    line = (release / "records.jsonl").read_text().splitlines()[list(stored.TUNED).index(name)]
    (file := tmp_path / "one.jsonl").write_text(line)
    store.import_from(file)
    product, operands, options, kernel = stored.TUNED[name]
    with gs.simulate(stored.TARGET, multiprocessors=stored.SMS):
        explanation = gs.explain(product, *operands, **options)
    assert explanation.tuning[0].startswith("tuned: your tuning record")
    chosen = explanation.candidates[0]
    assert chosen.name == kernel
    # Knobs that are newer than the record have their defaults.
    assert chosen.knobs.items() >= json.loads(line)["knobs"].items()


def test_a_record_is_found_by_its_epilogue_and_by_no_other(release, tmp_path, monkeypatch):
    use_empty_cache(tmp_path, monkeypatch)
    records = store.import_from(release / "epilogues.jsonl").records
    calls = [(name, dtype) for dtype in stored.FACTOR_TYPES for name in stored.EPILOGUES]
    with gs.simulate(stored.TARGET, multiprocessors=stored.SMS):
        for call, own in zip(calls, records, strict=True):
            explanation = stored.explain_epilogue(*call)
            assert explanation.tuning[0].startswith("tuned: your tuning record"), call
            key = keys.problem_key(explanation.problem)
            assert [x for x in records if respelt(key, x.problem) == x.problem] == [own]
    for damaged in (None, 1, [1, [], 9], [10**12, [], 0], [3, [[1, [0], ""]], 3], [3, [["", [], "x"]], 3]):
        assert respelt(key, {**own.problem, "function": damaged}) == key


def test_a_pickled_explanation_still_describes_its_problem(release):
    old = pickle.loads(gzip.decompress((release / "explanations.pickle.gz").read_bytes()))
    new = stored.explanations()
    for name, explanation in old.items():
        assert repr(explanation) and type(explanation) is type(new[name])
        assert explanation.problem == new[name].problem == pickle.loads(pickle.dumps(new[name].problem))
    assert old.keys() == new.keys()


def test_a_pickled_reference_to_any_public_name_still_opens(release):
    references = pickle.loads((release / "references.pickle").read_bytes())
    assert {"matmul", "ops.relu", "language.copy", "language.StridedTensor"} <= references.keys()
    for name, found in references.items():
        today = stored.public(name)
        is_instance = name.endswith(("Tensor", "Buffer")) and type(found) is type(today) is not type
        assert found == today or is_instance, name


@pytest.mark.parametrize("name", stored.PLANNED)
def test_a_pickled_plan_still_runs(release, name):
    plan = pickle.loads((release / "plans.pickle").read_bytes())[name]
    _, operands, arrays, options = stored.PLANNED[name]
    for each in (plan, pickle.loads(pickle.dumps(plan))):
        result = each(*operands, **arrays)
        result = np.vstack(result) if name == "list" else result
        np.testing.assert_array_equal(result, PLANNED_RESULTS[name])
        assert result.dtype == options.get("out_dtype", "float32")
        with pytest.raises(gs.ArgumentError, match="in this plan scale_a is absent"):
            each(*operands, **arrays, scale_a=2)


@pytest.mark.usefixtures("routes_everything")
def test_an_accelerated_model_still_loads_and_routes(release, caplog):
    torch = pytest.importorskip("torch")
    model, x = torch.load(release / "model.pt", weights_only=False), torch.from_numpy(B)
    with caplog.at_level("DEBUG", logger="gemmsmith"):
        result = model(x)
    assert "blas" in caplog.text
    plain = stored.model().double()
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(result, plain(x.double()).float())


def test_an_accelerated_model_with_a_list_loads_and_can_be_restored(release):
    torch = pytest.importorskip("torch")
    from gemmsmith.torch import restore

    (layer,) = model = torch.load(release / "model_list.pt", weights_only=False)
    assert layer(torch.ones(2)).tolist() == [3, 7]
    assert not any("forward" in vars(module) for module in restore(model).modules())


def test_a_pickled_reference_to_accelerate_still_opens(release):
    pytest.importorskip("torch")
    from gemmsmith.torch import accelerate

    assert pickle.loads(b"cgemmsmith.api.accelerate\naccelerate\n.") is accelerate


def test_a_pickled_tape_still_records(release):
    state = {"_backwards": [], "_steps": [], "_arrays": {}, "_results": {}, "_has_run": False, "_token": None}
    tape = object.__new__(pickle.loads(b"cgemmsmith.autodiff.tape\nTape\n."))
    vars(tape).update(state)
    x = gs.array(X, requires_grad=True)
    with tape:
        loss = gs.sum(gs.matmul(x, gs.array(Y)))
    tape.backward(loss)
    np.testing.assert_array_equal(x.grad, np.ones((6, 6)) @ Y.T)


def test_an_exported_graph_still_runs(release):
    torch = pytest.importorskip("torch")
    import gemmsmith.torch  # noqa: F401

    program = torch.export.load(release / "graph.pt2")
    results = program.module()(*map(torch.from_numpy, (A, B, ENDS)))
    expected = [
        (2 * X @ Y + 0.5 * X + Y[0]) * X + 1,
        Y[:, :1] * ((np.triu(X, 1) + np.eye(6)).T @ Y),
        X @ X.T,
        np.vstack([X[:5] @ Y, np.zeros(6)]),
        OUTER,
    ]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted)


def test_a_pickled_tile_kernel_still_runs(release):
    kernel, options = pickle.loads((release / "kernel.pickle").read_bytes())
    assert options == stored.tile_options()
    x = np.arange(32, dtype=np.float32)
    with gs.simulate(stored.TARGET):
        np.testing.assert_array_equal(kernel(x), 2 * x)
