"""The README and the docs stay true: their code runs, and their commands, links, paths and figures fit.

A page's blocks share one namespace. An HTML comment on the line before a block says how it runs:
`<!-- needs a card -->` only on a GPU, and `<!-- simulate sm_90a -->` under `gs.simulate`.
The README's real model is too large to download, so a tiny one stands for it.
"""

import importlib
import re
import runpy
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import gemmsmith as gs
from gemmsmith.backends.tile.gemm import KNOBS
from gemmsmith.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_LIBRARIES = ("cupy", "dask", "flax", "jax", "torch", "warp")
HUB = "HuggingFaceTB/SmolLM2-1.7B"

BLOCK = re.compile(
    r"^(?:<!-- (?:(?P<card>needs a card)|simulate (?P<target>\w+)) -->\n+)?```python\n(?P<code>.*?)^```",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    # Preceded by blank lines, so that a traceback gives the page's own line numbers.
    code: str
    needs_card: bool
    target: str | None


def blocks_of(page: Path) -> list[Block]:
    text = page.read_text()
    return [
        Block(
            "\n" * text.count("\n", 0, match.start("code")) + match["code"],
            bool(match["card"]),
            match["target"],
        )
        for match in BLOCK.finditer(text)
    ]


def run(blocks: list[Block], folder: Path) -> None:
    namespace, missing = {"__name__": "page"}, set()
    for number, block in enumerate(blocks):
        # The tile language reads a kernel's source from its file.
        file = folder / f"block_{number}.py"
        file.write_text(block.code)
        try:
            with gs.simulate(block.target) if block.target else nullcontext():
                exec(compile(block.code, str(file), "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_LIBRARIES:
                raise
            missing.add(error.name)
    if missing:
        pytest.skip(f"some blocks need {', '.join(sorted(missing))}")


def runs():
    for page in PAGES:
        blocks = [block for block in blocks_of(page) if HUB not in block.code]
        if without_card := [block for block in blocks if not block.needs_card]:
            yield pytest.param(without_card, id=page.name)
        if without_card != blocks:
            yield pytest.param(blocks, id=f"{page.name}-card", marks=pytest.mark.gpu)


@pytest.mark.parametrize("blocks", list(runs()))
def test_python_blocks_run(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(blocks, tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_readmes_model_trains(device, tmp_path, capsys):
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    from support.language_models import tiny

    tiny("Llama").save_pretrained(tmp_path)
    (block,) = (block for block in blocks_of(PAGES[0]) if HUB in block.code)
    code = block.code.replace(HUB, str(tmp_path)).replace("cuda", device).replace("2048", "16")
    run([block._replace(code=code)], tmp_path)
    assert "lm_head" in capsys.readouterr().out


def test_blocks_are_found_with_their_marks_and_can_fail(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n```text\nprose\n```\n<!-- needs a card -->\n```python\nx = 3\n```\n"
        "<!-- simulate sm_80 -->\n```python\nassert x == 2\n```\n"
    )
    blocks = blocks_of(page)
    assert [block[1:] for block in blocks] == [(False, None), (True, None), (False, "sm_80")]
    with pytest.raises(AssertionError) as failure:
        run(blocks, tmp_path)
    assert failure.traceback[-1].lineno + 1 == 13


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@each_page
def test_commands_take_the_options_that_are_shown(page):
    for line in re.findall(r"^gemmsmith ([^#>\n]+)", "\n".join(code_of(page)), re.MULTILINE):
        command, words = typer.main.get_command(app), shlex.split(line)
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= known, line


def code_of(page: Path) -> list[str]:
    """Its shell blocks, and what its prose has in backticks."""
    return re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL) + re.findall(
        r"`(.+?)`", prose_of(page)
    )


@each_page
def test_links_lead_to_files_and_their_headings(page):
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose_of(page))):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], name


def test_the_python_files_that_are_named_exist():
    files = [
        f"/{x.relative_to(ROOT)}"
        for top in ("docs", "examples", "src", "tests", "tools")
        for x in (ROOT / top).rglob("*.py")
    ]
    named = {
        (page.name, x)
        for page in PAGES
        for code in code_of(page)
        for x in re.findall(r"\b[a-z_\d/]*[a-z\d]\.py\b", code)
    }
    assert [(page, x) for page, x in sorted(named) if not any(file.endswith(f"/{x}") for file in files)] == []


def test_repeated_figures_are_those_of_the_measured_runs():
    script = runpy.run_path(str(ROOT / "tools" / "refresh_docs.py"))
    for page, name, text in script["derived"]():
        assert script["read"](page, name) == text, "run `python tools/refresh_docs.py`"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def section_of_reference(heading: str) -> str:
    return re.search(rf"^#+ {heading}\n(.*?)^#", prose_of(ROOT / "docs" / "reference.md"), re.M | re.S)[1]


@pytest.mark.parametrize("prefix", ["gs", "gemmsmith.torch", "gemmsmith.jax"])
def test_the_index_has_exactly_the_public_names(prefix):
    if framework := prefix.partition(".")[2]:
        pytest.importorskip(framework)
    module = importlib.import_module(prefix) if framework else gs
    listed = re.findall(rf"`{re.escape(prefix)}\.(\w+)`", section_of_reference("Index"))
    assert sorted(listed) == sorted(module.__all__)


def test_the_reference_has_exactly_the_main_kernels_knobs():
    cells = re.findall(r"^\| (`.*?) \|", section_of_reference("The main kernel"), re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(KNOBS)
