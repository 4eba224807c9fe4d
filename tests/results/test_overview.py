"""The table of accuracy, sharpness and the bound, its figures and its report, on a sweep whose values are known."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from made_up import BLOCKS, accuracy, pooled, sharpness, terms, write_lines, write_one, write_sweep
from scipy import stats
from support import cells, in_browser, level, rows, words, write_run

from domainbed_sharp import UserError, load_results
from domainbed_sharp.results import compare, correlate, plots, select
from domainbed_sharp.results.analysis.frame import read_results
from domainbed_sharp.results.figures import layouts, panel

CELLS = [(target, trial) for target in range(4) for trial in range(3)]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("overview"))


@pytest.fixture(scope="module")
def pacs(sweep):
    return load_results(sweep).query("dataset == 'PACS'")


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("domainbed_sharp.results.report.page._figures", lambda *args: [])


def mean(value):
    return np.mean([value(*cell) for cell in CELLS])


def edit(path, change):
    write_lines(path, [change(row) for row in rows(path)])


def test_the_default_table_fits_one_screen(sweep, dbsharp):
    text = dbsharp("collect_results", "--input_dir", sweep, "--strict").out
    assert len(text.splitlines()) < 50 and max(map(len, text.splitlines())) <= 100
    assert re.findall("== (.*), selection iid", text) == ["VLCS", "PACS", "All datasets"]
    assert "512" not in text and " - " not in text and text.count("--metrics all") == 1
    by_target, averages, across = [re.findall(r"([\d.]+) ±", line) for line in text.splitlines() if line[:3] == "SAM"][
        2:
    ]
    assert by_target == [f"{100 * accuracy('SAM', target, 1):.1f}" for target in (0, 1, 2, 3, 1.5)]
    flat = mean(lambda *c: pooled("PACS", "SAM", *c)), mean(lambda e, t: sharpness("PACS", "SAM", t, e, "target"))
    parts = pd.DataFrame(terms("SAM", *cell) for cell in CELLS).mean() * 100
    expected = [*(f"{each:.2f}" for each in flat), *(f"{each:.1f}" for each in (parts.sum(), *parts.iloc[1:3]))]
    assert averages == expected
    # SAM has half of ERM's sharpness on PACS, and an eighth on VLCS.
    assert across == [by_target[-1], "0.250", "0.250", *expected[2:]]


def test_the_table_for_a_paper_is_the_same_and_takes_another_baseline(sweep, dbsharp):
    def table(*flags):
        printed = dbsharp("table", "--input_dir", sweep, "--format", "csv", *flags).out
        return pd.read_csv(io.StringIO(printed), index_col=0)

    found = table()
    assert list(found["adaptive_trace Avg"]) == [1, 0.25, 0.75] and "geometric mean" in found["notes"].iloc[0]
    assert found.loc["SAM", "robust_tight.shift Avg"] == round(100 * terms("SAM", 0, 1)["shift"], 1)
    assert list(table("--baseline", "SAM")["adaptive_trace@target Avg"]) == [4, 1, 3]
    assert not any("adaptive" in name for name in table("--metrics", "accuracy"))
    across = cells(dbsharp, sweep, "--selection", "iid")["iid", "Avg", "SAM", "Avg", "adaptive_trace"]
    assert (float(across["mean"]), across["relative_to"]) == (pytest.approx(0.25), "ERM")


def test_every_address_has_its_value_and_comes_back_as_it_was_typed(sweep, dbsharp):
    """On PACS, with C held out."""
    expected = {
        "adaptive_trace": pooled("PACS", "ERM", 1, 1),
        "adaptive_trace@val": pooled("PACS", "ERM", 1, 1),
        "adaptive_trace@train": pooled("PACS", "ERM", 1, 1, "in"),
        "adaptive_trace@target": sharpness("PACS", "ERM", 1, 1, "target"),
        "adaptive_trace@C": sharpness("PACS", "ERM", 1, 1, "target"),
        "adaptive_trace@P": sharpness("PACS", "ERM", 1, 2, "out"),
        "adaptive_trace@env3": sharpness("PACS", "ERM", 1, 3, "out"),
        "loss": (0 * 1 + 2 * 3 + 3 * 4) / 8,
        "loss@val": (0 * 1 + 2 * 3 + 3 * 4) / 8 + 0.5,
        "loss@target": 1,
        "accuracy@train": 1,
        "accuracy@val": (0.95 + 0.93 + 0.92) / 3,
        "accuracy@S": 0.92,
        "accuracy@target": accuracy("ERM", 1, 1),
        "robust_tight.robustness": terms("ERM", 1, 1)["robustness"],
        "robust_tight.shift@target": terms("ERM", 1, 1)["shift"],
    }
    found = cells(dbsharp, sweep, "--selection", "iid", "--metrics", *expected)
    assert {name: float(found["iid", "PACS", "ERM", "C", name]["mean"]) for name in expected} == pytest.approx(expected)
    # S is the third domain of VLCS, which has no P.
    assert float(found["iid", "VLCS", "ERM", "C", "accuracy@S"]["mean"]) == pytest.approx(0.93)
    assert ("iid", "VLCS", "ERM", "C", "adaptive_trace@P") not in found


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        ("adaptive_trace@targt", "Did you mean target"),
        ("adaptive_trace@new", "--test_set new=FOLDER"),
        ("adaptiv_trace@val", "Did you mean adaptive_trace"),
        ("robust_tight.shfit", "Did you mean robust_tight.shift"),
        ("robust_tight.sample_loss", "Unknown term of robust_tight"),
        ("loss.shift", "loss has no terms"),
        ("robust_tight@val", "leave out @val"),
        ("regret@val", "leave out @val"),
        ("loss@", "Unknown metric"),
        ("algorithm", "Unknown metric"),
    ],
)
def test_a_wrong_address_is_explained_in_a_command_and_in_python(sweep, pacs, dbsharp, metric, said):
    assert said in dbsharp("table", "--input_dir", sweep / "PACS-ERM-0-0", "--metrics", metric, status=2).err
    with pytest.raises(UserError, match=re.escape(said)):
        compare(pacs, metrics=[metric])


def test_the_three_words_win_over_a_domain_and_a_domain_over_a_number(dbsharp, tmp_path):
    write_one(tmp_path / "run", "PACS", "ERM", 0, 0, environments=["env1", "env2", "target", "a@b.shift"])
    expected = {"loss@env1": 0, "loss@env2": 1.5, "loss@target": 0, "loss@a@b.shift": 3.5, "loss@env3": 3.5}
    found = cells(dbsharp, tmp_path, "--metrics", *expected)
    assert {key[4]: float(row["mean"]) for key, row in found.items()} == expected


def test_python_takes_addresses_also_after_a_csv(pacs):
    frame = pd.read_csv(io.StringIO(pacs.to_csv(index=False)))
    gains = [100 * (terms("SWAD", 0, trial)["shift"] - terms("ERM", 0, trial)["shift"]) for trial in range(3)]
    found = compare(frame, metrics=["robust_tight.shift", "adaptive_trace@env1"]).set_index(["algorithm", "metric"])
    interval = 100 * found.loc[("SWAD", "robust_tight.shift"), ["low", "high"]].to_numpy(float)
    assert interval == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval())
    # C is a source in three of four cells.
    assert found.loc[("SAM", "adaptive_trace@env1"), "difference"] == pytest.approx(-1.1 * 1.1 * (3 + 3) / 4)
    assert set(plots.curves(frame, metric="loss@P").lines[0].get_ydata()) == {2.375}
    runs = select(frame).query("test_env == 0")
    expected = stats.kendalltau(runs["adaptive_trace@target"], runs["robust_tight.shift"]).statistic
    found = correlate(frame, ["adaptive_trace@target"], against="robust_tight.shift").set_index("scope")["tau"]
    assert (found["within"], found["pooled"]) == pytest.approx((1, expected))


def test_correlate_asks_about_a_term_and_shows_no_vacuous_bound(sweep, dbsharp):
    printed = dbsharp("correlate", "--input_dir", sweep, "--against", "robust_tight.robustness").out
    assert "τ with robust_tight.robustness" in printed and re.search(r"\nadaptive_trace@target +-1.00", printed)
    assert not re.search(r"\nrobust ", printed) and "Gain" not in printed and "Granulated" not in printed
    assert re.search(r"\nrobust ", dbsharp("correlate", "--input_dir", sweep, "--metrics", "robust").out)


def test_reading_few_steps_gives_what_reading_all_gives(tmp_path):
    generator = np.random.default_rng(0)
    for index in range(8):
        steps = {step: generator.choice([0.3, 0.5, 0.7], (4, 2)).tolist() for step in (0, 1, 10, 11, 100)}
        values = {step: {"relative_flatness": generator.random()} for step in steps}
        folder = write_run(tmp_path / str(index), steps, values, trial_seed=index % 2, hparams_seed=index // 2)
        found = [{"step": row["step"]} | row for row in rows(folder / "sharpness.jsonl")]
        write_lines(folder / "sharpness.jsonl", found if index % 4 else found[::-1])
    few, whole = (read_results(tmp_path, rules=rules) for rules in (["iid"], None))
    assert len(few.checkpoints) < len(whole.checkpoints)
    for rule in ("iid", "oracle", "last"):
        pd.testing.assert_frame_equal(*(each.selected(rule).reset_index(drop=True) for each in (few, whole)))


def test_averages_span_the_targets_that_every_row_has(dbsharp, tmp_path):
    write_sweep(tmp_path, ["PACS"], ["ERM"], range(3), [0])
    write_sweep(tmp_path, ["PACS"], ["SAM"], [1, 2], [0])
    text = dbsharp("collect_results", "--input_dir", tmp_path).out
    assert re.search(r"\nERM +70.0 +72.0 +74.0 +73.0", text) and "span only C, P: 2 of its 4 targets" in words(text)
    assert re.findall(r"\nERM +(\S+) +(\S+) +\n", (tmp_path / "results.txt").read_text()) == [("X", "X")] * 3


def test_more_trials_for_one_cell_give_the_true_counts_and_no_advice(dbsharp, tmp_path):
    write_sweep(tmp_path, ["PACS"], ["ERM"], trials=range(2))
    write_sweep(tmp_path, ["PACS"], ["ERM"], [0], range(2, 5))
    assert "over 2 to 5 trials, and over 2 where" in (
        table := dbsharp("table", "--input_dir", tmp_path, "--strict").out
    )
    assert "Over 5 trials." in table and "Launch" not in dbsharp("collect_results", "--input_dir", tmp_path).out
    whole = 100 * accuracy("ERM", 1.5, 0.5)  # of the two trials that have every target
    assert f"ERM {whole:.1f} +/-" in words((tmp_path / "results.txt").read_text().split("Averages")[1])


def bold(dbsharp, folder, metric):
    table = dbsharp("table", "--input_dir", folder, "--format", "markdown", "--metrics", metric).out
    return re.findall(r"\n\| (\w+).*\*\*", table)


def test_no_collapsed_model_vacuous_bound_or_lone_value_is_the_best(dbsharp, tmp_path, no_figures):
    write_sweep(tmp_path, ["PACS"], ["ERM", "SWAD"], [0])
    assert bold(dbsharp, tmp_path, "adaptive_trace") == ["SWAD"] and bold(dbsharp, tmp_path, "robust") == []
    write_sweep(tmp_path, ["PACS"], ["SAM"], [0], source=0.22)
    assert bold(dbsharp, tmp_path, "adaptive_trace") == ["SWAD"]
    assert "SAM is clearly" not in words(dbsharp("compare", "--input_dir", tmp_path).out)
    dbsharp("report", "--input_dir", tmp_path, "--output", tmp_path / "report.html")
    assert "<dd>SWAD has the lowest sharpness" in (tmp_path / "report.html").read_text()
    rings = [line for line in plots.scatter(load_results(tmp_path)).lines if line.get_markerfacecolor() == "none"]
    assert [len(line.get_xdata()) for line in rings] == [3, 0]
    for path in tmp_path.glob("*-S*/bounds.jsonl"):
        path.unlink()
    assert bold(dbsharp, tmp_path, "robust_tight") == []


def as_released(folder):
    """Release 0.3.0 had no traces, and another robust_tight."""
    edit(folder / "sharpness.jsonl", lambda row: {key: row[key] for key in row if not key.endswith("_trace")})
    edit(folder / "bounds.jsonl", lambda row: row | {"settings": {}})
    stored = json.loads((folder / "run.json").read_text())
    stored["quantities"] = {"relative_flatness": {"title": "Sharpness", "role": "main"}}
    (folder / "run.json").write_text(json.dumps(stored))


def test_old_runs_show_the_measure_of_the_head_under_its_own_title_and_no_terms(dbsharp, tmp_path):
    for folder in list(write_sweep(tmp_path, ["PACS"], ["ERM", "SAM"], [0]).iterdir()):
        as_released(folder)
    text = words(dbsharp("collect_results", "--input_dir", tmp_path).out)
    assert "Relative flatness on target" in words(dbsharp("table", "--input_dir", tmp_path, "--format=markdown").out)
    assert "Relative flatness" in text and "Sharpness" not in text and "Shift (%)" not in text
    assert "Left out: Shift, Robustness." in text and "measure --overwrite --bounds robust_tight" in text
    assert not cells(dbsharp, tmp_path, "--metrics", "robust_tight.shift")
    assert "relative flatness" in plots.scatter(load_results(tmp_path)).get_xlabel()
    write_sweep(tmp_path, ["PACS"], ["SWAD"], [0])
    found = {(key[2], key[4]) for key in cells(dbsharp, tmp_path, "--selection", "iid") if key[2] != "SAM"}
    assert found > {("ERM", "relative_flatness"), ("ERM", "robust_tight_v1"), ("SWAD", "robust_tight.shift")}
    assert not found & {("ERM", "robust_tight"), ("ERM", "robust_tight.shift"), ("ERM", "adaptive_trace")}


def test_a_head_that_did_not_train_is_no_evidence_of_flatness(dbsharp, tmp_path, no_figures):
    for folder in list(write_sweep(tmp_path, ["PACS"], ["ERM", "SAM"], [0], fixed_head=True).iterdir()):
        as_released(folder)
    dbsharp("report", "--input_dir", tmp_path, "--output", tmp_path / "report.html")
    said = [dbsharp(name, "--input_dir", tmp_path).out for name in ("collect_results", "table", "compare", "correlate")]
    for text in [*said, (tmp_path / "report.html").read_text()]:
        assert not re.search("(?i)relative.flatness|is clearly", text)
    assert "dbsharp measure" in dbsharp("plot", "scatter", "--input_dir", tmp_path, "--output", "a.png", status=2).err
    for name in ("collect_results", "table", "compare", "correlate"):
        text = words(dbsharp(name, "--input_dir", tmp_path, "--metrics", "relative_flatness").out)
        assert "no evidence of flatness" in text and "textbf" not in text and "is clearly" not in text


def test_a_further_test_set_is_an_address_and_two_folders_never_share_its_name(dbsharp, tmp_path):
    def scored(algorithm, fingerprint):
        sets = {"v2": {"folder": "/v2", "fingerprint": fingerprint, "classes": ["a"], "size": 9}}
        folder = write_one(tmp_path / algorithm, "PACS", algorithm, 0, 0, test_sets=sets)
        lines = [
            {"step": step, "set": "v2", "n": 9, "accuracy": 1 - step / 10, "loss": len(algorithm)} for step in (5, 9)
        ]
        write_lines(folder / "test_sets.jsonl", lines)

    scored("ERM", "one"), scored("SWAD", "one")
    found = cells(dbsharp, tmp_path, "--selection", "iid", "--metrics", "accuracy@v2", "loss@v2")
    assert [float(row["mean"]) for row in found.values()] == pytest.approx([0.1, 3, 0.1, 4])
    scored("SAM", "other")
    paired = compare(frame := load_results(tmp_path), metrics=["loss@v2"])
    assert paired.set_index("algorithm")["difference"].to_dict() == {"SWAD": 1}
    assert "the pictures of v2" in frame.attrs["warnings"][0]["cause"] and bold(dbsharp, tmp_path, "loss@v2") == []


def test_layers_and_terms_draw_the_parts_of_the_tables_values(pacs):
    for metric, whole in [
        ("adaptive_trace", mean(lambda *cell: pooled("PACS", "SAM", *cell))),
        ("adaptive_trace@train", mean(lambda *cell: pooled("PACS", "SAM", *cell, "in"))),
        ("adaptive_trace@C", 1.1 * 1.1 * (3 + 3) / 4),
    ]:
        ax = plots.layers(pacs, metric=metric, algorithms=["SAM"])
        assert ax.lines[0].get_ydata() == pytest.approx([whole * share for share in BLOCKS.values()])
    assert [label.get_text() for label in ax.get_xticklabels()] == list(BLOCKS)
    negative = pacs.assign(**{"robust_tight.shift": -0.03})
    bars = plots.terms(negative, test_env="C", algorithms=["SAM"]).patches
    robustness = 100 * terms("SAM", 1, 1)["robustness"]
    assert [bar.get_width() for bar in bars] == pytest.approx([5, -3, robustness, 2])
    assert [bar.get_x() for bar in bars] == pytest.approx([0, 0, 5, 5 + robustness])
    with pytest.raises(UserError, match="one step at most"):
        plots.curves(pacs, metric="calibrated_trace")


def test_the_scatter_of_several_datasets_has_the_tables_means_and_no_legend_on_its_data(sweep):
    figure = layouts.draw("scatter", read_results(sweep), layouts.Options(selection="iid", algorithms=["SAM", "ERM"]))
    assert [ax.get_title().split()[0] for ax in figure.axes] == ["VLCS", "PACS"]
    assert "iid selection" in figure.get_supxlabel()
    points, bars, middle, others, *_ = (line.get_xydata() for line in figure.axes[1].lines)
    trials = [100 * accuracy("SAM", 1.5, trial) for trial in range(3)]
    assert middle[0] == pytest.approx([mean(lambda *cell: pooled("PACS", "SAM", *cell)), np.mean(trials)])
    assert bars[3:, 1] == pytest.approx(stats.ttest_1samp(trials, 0).confidence_interval())
    tau = stats.kendalltau(*np.concatenate([points, others]).T).statistic
    assert figure.axes[1].get_title().replace("−", "-") == f"PACS\nτ = {tau:+.2f}"
    alone = plots.scatter(load_results(list(sweep.glob("PACS-*-0-*"))))
    for own, legend in ((figure, figure.legends[0]), (alone.figure, alone.get_legend())):
        own.draw_without_rendering()
        assert not any(legend.get_window_extent().overlaps(ax.bbox) for ax in own.axes)


def test_two_methods_radii_share_an_axis_and_a_collapsed_run_is_a_ring(tmp_path):
    for name, radius in [("SAM", 0.1), ("SAM", 0.2), ("SAM", 1), ("FAM", 0.1), ("FAM", 0.3)]:
        hparams, steps = {f"{name.lower()}_rho": radius}, {0: level(0.6, 0.16 if radius == 1 else 0.9)}
        about = {"algorithm": name, "hparams": json.dumps(hparams), "resolved": {"sam_rho": 0.05} | hparams}
        write_run(tmp_path / f"{name}{radius}", steps, {0: 1 / radius}, **about)
    lines = plots.hparam(load_results(tmp_path), name=["sam_rho", "fam_rho"]).lines
    drawn = {(line.get_label().strip(), line.get_markerfacecolor() == "none"): list(line.get_xdata()) for line in lines}
    assert (drawn["SAM", False], drawn["FAM", False]) == ([0.1, 0.2], [0.1, 0.3])
    assert [each for (_, ring), each in drawn.items() if ring] == [[1], []]


def test_a_level_line_has_the_draws_of_the_grid_beside_it(tmp_path):
    for radius in (0.02, 0.05):
        about = {"hparams": json.dumps({"sam_rho": radius}), "resolved": {"sam_rho": radius}}
        write_run(tmp_path / f"{radius}", {0: level(0.6)}, algorithm="SAM", **about)
    for draw, value in enumerate([0.7, 0.3]):
        write_run(tmp_path / f"{draw}", {0: level(value)}, hparams_seed=draw)
    ax = plots.hparam(load_results(tmp_path), name="sam_rho", metric="accuracy")
    assert next(line for line in ax.lines if line.get_label().strip() == "ERM").get_ydata()[0] == pytest.approx(70)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0.02", "0.05"]


def test_one_dataset_gets_only_its_own_warnings_and_a_target_has_a_number(dbsharp, tmp_path):
    for dataset, source in (("PACS", 0.9), ("VLCS", 0.1)):
        write_run(tmp_path / "out" / dataset, {0: level(0.5, source), 1: level(0.5, source)}, dataset=dataset)
    for asked in (["table"], ["plot", "curves", "--test_envs", 0, "--output", tmp_path / "curves.png"]):
        printed = [dbsharp(*asked, "--input_dir", tmp_path / "out", "--dataset", each).err for each in ("PACS", "VLCS")]
        assert ["chance" in each for each in printed] == [False, True]


def test_the_report_opens_with_three_answers_and_fits_a_narrow_window(sweep, dbsharp, tmp_path, no_figures):
    dbsharp("report", "--input_dir", *sweep.glob("PACS*"), "--output", page := tmp_path / "report.html")
    best, flattest, bound = re.findall("<dd>(.*?)</dd>", text := page.read_text())
    error, parts = 100 * (1 - accuracy("SAM", 1.5, 1)), terms("SAM", 1.5, 1)
    assert best.startswith("SAM is the best") and "Lower is flatter" in flattest and "survives calibration" in flattest
    value = mean(lambda *cell: pooled("PACS", "SAM", *cell))
    assert flattest.startswith(f"SAM has the lowest sharpness on held-out source examples: {value:.2f}")
    assert f"averages {error + 2:.1f}%, where {error:.1f}% was observed" in bound
    assert f"largest term is the robustness, with {100 * parts['robustness']:.1f} points" in bound
    assert "`" not in text and "512" not in text and "<td>–" not in text
    assert set(re.findall('href="#(.*?)"', text)) == set(re.findall('<h2 id="(.*?)"', text))
    scrolled = """(() => {
        document.body.style.width = "468px";
        const box = document.querySelector(".scroll"), left = e => e.getBoundingClientRect().left;
        box.scrollLeft = 200;
        const kept = [box.querySelector("tbody th"), box.previousElementSibling].every(e => left(e) == left(box));
        return [box.scrollLeft, kept, document.body.scrollWidth].join();
    })()"""
    assert in_browser(page, scrolled) == "200,true,500"


def test_an_algorithm_keeps_its_look_in_a_dataset_that_lacks_others(tmp_path):
    names = ["ERM", "IRM", "GroupDRO", "CORAL", "DANN", "RSC", "SAM", "SAGM", "DISAM", "FAM", "SWAD"]
    for dataset, own in {"VLCS": [*names, "Mixup"], "PACS": names}.items():
        for name in own:
            write_run(tmp_path / dataset / name, {0: level(0.5)}, dataset=dataset, algorithm=name)
    frame = load_results([tmp_path / "VLCS", tmp_path / "PACS"])
    assert panel.looks(load_results(tmp_path / "PACS"))["IRM"] != panel.looks(frame)["IRM"]
    assert panel.looks(frame.query("dataset == 'PACS'")) == panel.looks(frame)
