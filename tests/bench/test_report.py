import json

import pytest
from rich.console import Console

from gemmsmith.bench import plot, report
from gemmsmith.bench.case import Case
from gemmsmith.bench.limits import Limits
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.results import Goal, Measurement, Result, Run
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU

GOAL = Goal(0.97, 1.05)
RUN = Run(
    {"cuda:0": "A card", "NVRTC": "13.0"},
    [
        Result(
            "dense", "fast", 10**11, GOAL, Measurement(2e-4, {"cuBLAS": 3e-4, "PyTorch": 2.5e-4}, "tile x")
        ),
        Result(
            "dense", "slow", 10**11, GOAL, Measurement(4e-2, {"cuBLAS": 2e-2}, "tile x", notes=["A note."])
        ),
        Result("dense", "broken", 10**11, GOAL, Measurement(error="element [/0] is nan")),
        Result("host", "import", None, Goal(allowance=0.15), Measurement(0.05)),
    ],
)


@pytest.mark.parametrize(
    ("goal", "measured", "verdict"),
    [
        (GOAL, Measurement(1, {"x": 1.05}), "reaches aim"),
        (GOAL, Measurement(1, {"x": 0.97}), "holds"),
        (GOAL, Measurement(1, {"x": 2, "y": 0.96}), "misses"),
        (GOAL, Measurement(1), "measured"),
        (Goal(), Measurement(1, {"x": 0.1}), "measured"),
        (GOAL, Measurement(None, {"x": 1}, error="wrong"), "failed"),
        (GOAL, Measurement(), "skipped"),
        (Goal(allowance=2), Measurement(2.5), "misses"),
        (Goal(allowance=2), Measurement(2.5, {"x": 1}), "holds"),
    ],
)
def test_verdicts(goal, measured, verdict):
    assert Result("group", "row", None, goal, measured).verdict == verdict


def test_markdown():
    assert report.markdown(RUN, goals=True).splitlines() == [
        "cuda:0: A card; NVRTC: 13.0",
        "",
        "4 rows: 1 at the aim, 1 holding the floor, 1 below the floor, 1 failed. "
        "Slower than the fastest peer: 1.",
        "",
        "- 0.50x: dense, slow",
        "",
        "### dense",
        "",
        "| workload | served by | time | TFLOP/s | fastest peer | speed-up | floor | aim | verdict |",
        "| --- | --- | --: | --: | --: | --: | --: | --: | --- |",
        "| fast | tile x | 200 us | 500 | PyTorch 250 us | 1.25x | 0.97 | 1.05 | reaches aim |",
        "| slow | tile x | 40.0 ms | 2.50 | cuBLAS 20.0 ms | 0.50x | 0.97 | 1.05 | misses, slower |",
        "| broken |  | failed |  |  |  | 0.97 | 1.05 | failed |",
        "",
        "broken failed: element [/0] is nan",
        "",
        "A note.",
        "",
        "### host",
        "",
        "| workload | time | floor | verdict |",
        "| --- | --: | --: | --- |",
        "| import | 50.0 ms | 150 ms | holds |",
    ]


@pytest.mark.parametrize(
    ("width", "loss"),
    [
        (120, "slow tile x 40.0 ms 2.50 cuBLAS 20.0 ms 0.50x 0.97 1.05 misses, slower"),
        (72, "slow 40.0 ms cuBLAS 20.0 ms 0.50x 0.97 1.05 misses, slower"),
    ],
)
def test_the_terminal_shows_losses_and_errors_as_they_are(width, loss):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(report.tables(RUN, width, goals=True))
    lines = [" ".join(line.split()) for line in capture.get().splitlines()]
    assert loss in lines
    assert "broken failed: element [/0] is nan" in lines


def test_a_long_group_shows_its_mean_and_its_worst_rows():
    speedups = [4.0] * 14 + [0.25] * 3 + [1.0] * 5
    rows = [
        Result("sweep", f"row{i}", 1, Goal(0.9), Measurement(1, {"x": x})) for i, x in enumerate(speedups)
    ]
    rows += [Result("sweep", f"broken{i}", 1, Goal(0.9), Measurement(error="wrong")) for i in range(11)]
    text = report.markdown(Run({}, rows), goals=True)
    assert "33 problems, of which 3 missed the floor and 11 failed" in text
    assert "33 rows in the sweep: 0 at the aim, 19 holding the floor, 3 below the floor, 11 failed" in text
    assert "geometric mean 2.00, worst 0.25, best 4.00" in text
    assert all(f"| row{i} |" in text for i in range(14, 22))
    assert "| row13 |" not in text
    assert text.count("failed: wrong") == 11


@pytest.mark.parametrize(("speedup", "verdict"), [(1.03, "misses"), (1.05, "holds")])
def test_a_groups_mean_has_a_floor(speedup, verdict):
    row = Result(
        "layers", "row", 1, Goal(0.97, mean_floor=1.04, mean_aim=1.12), Measurement(1, {"x": speedup})
    )
    assert f"The mean {verdict} its floor of 1.04; the aim is 1.12." in report.markdown(
        Run({}, [row] * 20), goals=True
    )


def test_a_loss_shows_even_where_the_floor_holds_or_there_is_none():
    rows = [
        Result("g", name, None, goal, Measurement(1, {"x": x}))
        for name, goal, x in (("level", GOAL, 0.996), ("close", GOAL, 0.98), ("free", Goal(), 0.7))
    ]
    text = report.markdown(Run({}, rows), goals=True)
    assert (
        "1 with no floor. Slower than the fastest peer: 2.\n\n- 0.70x: g, free\n- 0.98x: g, close\n" in text
    )
    assert [line.split("|")[-2] for line in text.splitlines()[-3:]] == [
        " holds ",
        " holds, slower ",
        " measured, slower ",
    ]


def test_users_see_times_ratios_and_the_share_of_the_limit_but_no_goals():
    limited = Result("dense", "limited", 10**9, GOAL, Measurement(1e-4, {"x": 1e-4}, limit_seconds=8e-5))
    long = [Result("layers", "row", 1, Goal(0.97, mean_floor=1.04), Measurement(1, {"x": 2}))] * 20
    text = report.markdown(Run({}, [*RUN.results, limited, *long]))
    assert "5 rows: 1 faster than the fastest peer, 1 level, 1 slower, 1 with no peer, 1 failed." in text
    assert "| limited |  | 100 us | 10.0 | x 100 us | 1.00x | 80% |" in text
    assert not any(word in text for word in ("floor", "aim", "holds", "misses"))


def test_the_plot_has_a_dot_for_each_timed_row(tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "run.png"
    odd = Result("$\\nothing$", "row", None, GOAL, Measurement(1, {"x": 3}))
    figure = plot.new_figure(path)
    plot.draw_speedups(figure, Run(RUN.machine, [*RUN.results, odd]), path)
    assert path.read_bytes().startswith(b"\x89PNG")
    assert [x for dots in figure.axes[0].collections[::2] for x, _ in dots.get_offsets()] == [1.25, 0.5, 3]
    with pytest.raises(ArgumentError, match="nothing to plot"):
        plot.draw_speedups(plot.new_figure(path), Run({}, RUN.results[2:]), path)


@pytest.mark.parametrize(
    ("case", "seconds"),
    [
        (Case(1000, 1000, 1000), 2e9 / 4e12),
        (Case(1, 1000, 1000), 2 * 1_002_000 / 1e11),
        (Case(1000, 1000, 1000, dtypes.complex128), 8e9 / 5e11),
        (Case(1000, 1000, 1000, dtypes.float32, precision="tf32"), 2e9 / 2e12),
    ],
    ids=str,
)
def test_the_limit_is_that_of_arithmetic_or_of_memory(case, seconds):
    limits = Limits({1: 8e12, 2: 4e12, 4: 1e12, 8: 5e11}, 1e11)
    assert limits.seconds([problem_of(case, CPU)], case.flops) == pytest.approx(seconds)


def test_saved_results_load_as_they_were(tmp_path):
    RUN.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == RUN
    first = json.loads(RUN.to_json())["results"][0]
    assert (first["speedup"], first["verdict"]) == (1.25, "reaches aim")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read"),
        ("{", "does not hold results"),
        ("[]", "does not hold results"),
        ('{"format": 1, "machine": {}, "results": [{}]}', "does not hold results"),
        ('{"format": 2}', "in format 2"),
    ],
)
def test_other_files_are_refused(content, complaint, tmp_path):
    path = tmp_path / "run.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(ArgumentError, match=complaint):
        Run.load(path)
