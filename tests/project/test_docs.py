"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
from types import FunctionType

import pytest
import torch
from support import ROOT, blocks, command_lines, python, rows, saved_weights, slow

import domainbed_sharp
from domainbed_sharp import algorithms, bounds, load_results, open_run, results
from domainbed_sharp.bounds import definition
from domainbed_sharp.bounds.evidence import Evidence
from domainbed_sharp.measures import Measure
from domainbed_sharp.results import plots
from domainbed_sharp.scripts.main import COMMANDS, run
from domainbed_sharp.sweep import planning
from domainbed_sharp.sweep.spec import read_spec
from domainbed_sharp.trained.run import TrainedRun

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links(page):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_pages_that_the_code_names_are_there():
    named = {
        page for path in ROOT.glob("domainbed_sharp/**/*.py") for page in re.findall(r"docs/\S+?\.md", path.read_text())
    }
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize(
    "page",
    [slow(p) if p.stem in ("analysis", "sweeps") else p for p in PAGES if blocks(p, "bash quick")],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_quick_commands(page, dbsharp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = [dbsharp(*words).out for block in blocks(page, "bash quick") for words in command_lines(block)]
    runs = [path.parent for path in sorted(tmp_path.rglob("results.jsonl"))]
    assert runs or f"MB in {tmp_path}" in printed[-1]
    for folder in runs[:1]:
        record, opened = rows(folder / "results.jsonl")[-1], open_run(folder)
        (env,) = record["args"]["test_envs"]
        right = [opened.predict(x[None]).argmax().item() == int(y) for x, y in opened.splits[env, "in"]]
        assert record[f"env{env}_in_acc"] == pytest.approx(sum(right) / len(right), abs=0.002)
        assert record[f"env{env}_in_acc"] > 0.2, "ten classes, so the example has learnt nothing"


def test_python_examples(capsys):
    page = ROOT / "docs/reference/python.md"
    for block in blocks(page, "python"):
        exec(block, {})
    assert "certificate" in capsys.readouterr().out
    assert all(re.search(rf"`{name}[`(]", page.read_text()) for name in bounds.__all__)


@pytest.mark.parametrize(("name", "count"), [("python", 29), ("extending", 13)])
def test_every_signature_is_that_of_the_code(name, count):
    """The names, their order and where the keywords begin, and each default that the page gives."""
    owners = [domainbed_sharp, results, plots, bounds, algorithms, definition, TrainedRun]
    owners += [algorithms.TwoPassRule, algorithms.Averager, Measure, Evidence]
    shown = re.findall(r"`(\w+)\(([^`]*)\)`", (ROOT / f"docs/reference/{name}.md").read_text())
    # Those of a model, and the mention of a function without its parameters.
    shown = [each for each in shown if each not in (("predict", "x"), ("predict", ""), ("measure", ""))]
    assert len(shown) == count
    for function, text in shown:
        found = (getattr(owner, function, None) for owner in owners)
        code = next(each for each in found if isinstance(each, FunctionType | type))
        real = [each for each in inspect.signature(code).parameters.values() if each.name != "self"]
        written = inspect.signature(eval(f"lambda {text}: None")).parameters.values()
        assert [(each.name, each.kind) for each in written] == [(each.name, each.kind) for each in real], function
        assert all(own.default in (own.empty, each.default) for own, each in zip(written, real, strict=True)), function


def test_the_example_spec(host, tmp_path):
    (tmp_path / "my.toml").write_text(blocks(ROOT / "docs/reference/sweeps.md", "toml")[0])
    _, jobs, _ = planning.plan(read_spec(tmp_path / "my.toml"), {"output_dir": str(tmp_path)}, need_data=False)
    assert len(jobs) == 2 * 4 * 3 * (20 + 2 + 20)


def test_the_example_extension(tmp_path):
    page = ROOT / "docs/reference/extending.md"
    (tmp_path / "my_flat.py").write_text(blocks(page, "python")[0])
    metadata = tmp_path / "my_flat-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my_flat\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(re.sub(r"(\S+) =\n +", r"[\1]\n", blocks(page, "ini")[0]))
    python("-m", "domainbed_sharp", *command_lines(blocks(page, "bash")[0])[0], cwd=tmp_path)
    assert rows(tmp_path / "train_output/results.jsonl")[0]["hparams"]["signsam_rho"] == 1e-4
    last, weights = load_results(tmp_path / "train_output").iloc[-1], saved_weights(tmp_path / "train_output/model.pkl")
    assert last["weight_norm"] == pytest.approx(torch.cat([p.flatten() for p in weights.values()]).norm().item(), 1e-4)
    assert last["source_error"] == pytest.approx(1 - last["val_accuracy"], abs=1e-3)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run([command, "--help"])
    assert f"example:\n  dbsharp {command}" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    code = """
import contextlib, sys
from domainbed_sharp.scripts.main import COMMANDS, run
for words in [["--version"], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        run(words)
print(sorted({"torch", "pandas", "numpy"} & set(sys.modules)))
"""
    assert python("-c", code).stdout.endswith("\n[]\n")


def test_the_demo_prints_its_table_and_writes_the_report(dbsharp, tmp_path, monkeypatch):
    from domainbed_sharp.scripts import demo

    smaller = demo.SPEC.replace("n_trials = 6", "n_trials = 1").replace("1001", "30").replace('"SAM", "SWAD"', '"SAM"')
    monkeypatch.setattr(demo, "SPEC", smaller)
    printed = dbsharp("demo", "--output_dir", tmp_path).out
    accuracy = load_results(tmp_path).query("last and algorithm == 'SAM'")["accuracy"].item()
    assert re.search(rf"\nSAM +{100 * accuracy:.1f} ", printed) and "is the best here" in printed
    assert printed.endswith(f"{tmp_path / 'report.html'}.\n") and (tmp_path / "report.html").exists()


@pytest.mark.whole
def test_the_whole_demo_has_no_warning_and_no_vacuous_bound(dbsharp, tmp_path):
    printed = dbsharp("demo", "--output_dir", tmp_path)
    assert "warning" not in (printed.err + printed.out).lower()
    assert all(row["value"] < 1 for path in tmp_path.glob("*/bounds.jsonl") for row in rows(path))
