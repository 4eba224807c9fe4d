"""Runs whose numbers would mislead without a word of explanation."""

import json
import math

import pytest
from support import TINY, cells, level, rows, warned, words, write_run

from domainbed_sharp import load_results


def tables(dbsharp, root, *commands):
    return [words(dbsharp(command, "--input_dir", root).out) for command in commands]


@pytest.mark.parametrize("ends", [range(200, 1400, 100), range(57, 1200, 100)])
def test_runs_that_stopped_early_share_a_row_with_a_note(dbsharp, tmp_path, ends):
    for index, end in enumerate(ends):
        steps = {step: level(0.5, env=index % 4) for step in [*range(0, end, 100), end]}
        write_run(tmp_path / str(index), steps, test_envs=[index % 4], trial_seed=index // 4)
    found = cells(dbsharp, tmp_path, "--strict")
    assert {key[2] for key in found} == {"ERM"} and found["iid", "PACS", "ERM", "Avg", "accuracy"]["n"] == "3"
    note = f"took from {ends[0] + 1} to {ends[-1] + 1} steps"
    assert all(note in text for text in tables(dbsharp, tmp_path, "collect_results", "table"))
    write_run(tmp_path / "short", {0: level(0.9), 100: level(0.9)}, steps=101)
    assert load_results(tmp_path)["algorithm"].nunique() == 2


def test_every_table_says_when_swad_was_chosen_before_its_average(dbsharp, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_sharp.results.report.page._figures", lambda *args: [])
    for name, description in (("ERM", None), ("SWAD", {"averager": {"first_step": 100}})):
        for index in range(12):
            steps = {0: level(0.5, 0.9, index % 4), 100: level(0.6, 0.8 if index < 10 else 0.95, index % 4)}
            args = {"algorithm": name, "test_envs": [index % 4], "trial_seed": index // 4}
            write_run(tmp_path / f"{name}{index}", steps, description=description, **args)
    note = "SWAD from before the averaging began in 10 of 12 cases"
    for command in ("collect_results", "table", "compare"):
        for form in ("latex", "csv"):
            assert note in words("".join(dbsharp(command, "--input_dir", tmp_path, "--format", form, "--strict")))
        assert note not in words(dbsharp(command, "--input_dir", tmp_path, "--selection", "last").out)
    dbsharp("report", "--input_dir", tmp_path, "--output", tmp_path / "report.html")
    assert note in (tmp_path / "report.html").read_text() and note in load_results(tmp_path).attrs["notes"][0]


@pytest.mark.parametrize(("accuracy", "share", "flagged"), [(0.95, 1, True), (0.95, 0.93, False), (1, 1, False)])
def test_a_model_that_gives_the_whole_target_one_class_is_flagged(dbsharp, tmp_path, accuracy, share, flagged):
    path = write_run(tmp_path / "a", {0: level(accuracy)}, {0: {"top_class_share": 0.5}}) / "sharpness.jsonl"
    lines = [row | ({} if row["env"] else {"top_class_share": share}) for row in rows(path)]
    path.write_text("".join(json.dumps(row) + "\n" for row in lines))
    assert (
        "collapsed on the target" in dbsharp("table", "--input_dir", tmp_path, "--strict", status=flagged).out
    ) == flagged


@pytest.mark.parametrize("loop", ["standalone", "script"])
def test_train_and_the_table_both_say_that_a_run_diverged(request, dbsharp, tmp_path, loop):
    engine = ["--engine", request.getfixturevalue("host").name] if loop == "script" else []
    flags = [*TINY, *engine, "--hparams", '{"lr": 1e30, "backbone": "mlp"}', "--bounds", "--output_dir", tmp_path]
    assert "warning: Some runs diverged" in dbsharp("train", *flags).err
    assert list(warned(tmp_path)) == ["diverged"] and "diverged" in dbsharp("table", "--input_dir", tmp_path).out
    for name in ("run.json", "sharpness.jsonl") if loop == "script" else ():
        (tmp_path / name).unlink()  # as plain DomainBed leaves it
        assert "diverged" in warned(tmp_path)


def test_a_loss_of_nan_is_no_divergence_while_the_model_still_learns(tmp_path):
    path = write_run(tmp_path / "a", {0: level(0.5, 0.8), 1: level(0.6)}) / "results.jsonl"
    path.write_text("".join(json.dumps(row | {"loss": math.nan}) + "\n" for row in rows(path)))
    assert not warned(tmp_path)


@pytest.mark.parametrize("command", ["table", "collect_results", "compare", "correlate", "hparams", "report", "plot"])
def test_runs_with_two_test_environments_give_an_output_or_the_reason(dbsharp, tmp_path, command):
    write_run(tmp_path / "a", {0: level(0.5)}, {0: 1.0}, test_envs=[0, 1])
    more = {"report": ["--output", tmp_path / "r.html"], "plot": ["curves", "--output", tmp_path / "p.png"]}
    status, reason = {
        "table": (2, "hold out several environments"),
        "compare": (2, "no other algorithm"),
        "hparams": (2, "holds out this environment alone"),
        "plot": (2, "None of these runs"),
    }.get(command, (0, "serve only `loo`"))
    assert reason in words("".join(dbsharp(command, *more.get(command, []), "--input_dir", tmp_path, status=status)))


@pytest.mark.parametrize("source", [0, 2])
def test_a_run_that_recorded_only_one_source_and_its_target_counts(dbsharp, tmp_path, source):
    steps = {0: level(0.5, 0.7, 5, 6), 1: level(0.6, 0.9, 5, 6), 2: level(0.7, 0.8, 5, 6)}
    path = write_run(tmp_path / "a", steps, dataset="RotatedMNIST", test_envs=[5]) / "results.jsonl"
    kept = [{k: v for k, v in row.items() if k[:3] != "env" or int(k[3]) in (source, 5)} for row in rows(path)]
    path.write_text("".join(json.dumps(row) + "\n" for row in kept))
    assert cells(dbsharp, tmp_path)["iid", "RotatedMNIST", "ERM", "75", "accuracy"]["mean"] == "0.6"


def test_a_hessian_from_few_examples_gets_a_warning(dbsharp, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_sharp.measures.hessian.HessianTrace.probes", 2)
    flags = [*TINY, "--bounds", "--measures", "hessian_trace", "--measure_params", "classifier.*", "--measure_samples"]
    assert "on 32 examples of each environment" in dbsharp("train", *flags, 32, "--output_dir", tmp_path / "few").err
    assert "too few" in dbsharp("table", "--input_dir", tmp_path / "few", "--metrics", "hessian_trace").out
    assert "too few" not in dbsharp("train", *flags, 128, "--output_dir", tmp_path / "enough").err
    write_run(tmp_path / "whole", {0: level(0.5)}, {0: {"hessian_trace": 1.0, "hessian_trace_n": 100}})
    assert not warned(tmp_path / "whole")
