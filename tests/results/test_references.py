"""`table --baseline` and `table --published`."""

import csv
import io
import re

import pytest
from support import level, write_run

from domainbed_sharp import load_results
from domainbed_sharp.results import compare
from domainbed_sharp.results.tables.published import published_rows


@pytest.fixture
def sweep(tmp_path):
    gains = {"ERM": [0, 0, 0], "Good": [0.05, 0.051, 0.052], "Noisy": [0.2, -0.05, 0.01], "Bad": [-0.1, -0.101, -0.102]}
    for name, own in gains.items():
        for trial, env in ((trial, env) for trial in range(3) for env in range(4)):
            steps = {5000: level(0.6 + own[trial], env=env)}
            write_run(tmp_path / f"{name}{trial}{env}", steps, algorithm=name, trial_seed=trial, test_envs=[env])
    return tmp_path


def test_the_marks_are_the_verdicts_of_compare(sweep, dbsharp):
    printed = dbsharp(
        "table", "--input_dir", sweep, "--baseline", "ERM", "--format", "markdown", "--rename", "Good", "Ours"
    ).out
    letters = {word: mark for mark, word in re.findall(r"<sup>(\w)</sup> Its mean is (\w+) than that of ERM", printed)}
    marks = dict(re.findall(r"^\| (\w+) .*<sup>(\w)</sup> \|$", printed, re.MULTILINE))
    assert marks == {"Ours": letters["higher"], "Bad": letters["lower"]} and "Holm" in printed
    verdicts = compare(load_results(sweep)).set_index("algorithm")["verdict"].to_dict()
    assert verdicts == {"Good": "higher", "Bad": "lower", "Noisy": "too few trials to tell"}


def test_one_trial_claims_no_test(tmp_path, dbsharp):
    for name, accuracy in (("ERM", 0.5), ("Good", 0.9)):
        write_run(tmp_path / name, {0: level(accuracy)}, algorithm=name)
    printed = dbsharp("table", "--input_dir", tmp_path, "--baseline", "ERM").out
    assert "no difference from ERM can be tested" in printed and "t-test" not in printed


def test_published_rows_stand_apart_and_are_never_bold(sweep, dbsharp):
    flags = "table", "--input_dir", sweep, "--published", "--baseline", "ERM"
    ours, theirs = dbsharp(*flags).out.split(r"\textit{Published}")
    assert r"\textbf{65.3}" in ours and r"\textbf" not in theirs and "88.1" in theirs and "khanrc/swad" in theirs
    assert "Unlike" not in ours and "have last selection" in dbsharp(*flags, "--selection", "last").out
    table = list(csv.DictReader(io.StringIO(dbsharp(*flags, "--format", "csv").out)))
    (erm,) = (row for row in table if (row["algorithm"], row["published"]) == ("ERM", "True"))
    assert (erm["accuracy A"], erm["accuracy Avg"]) == ("84.7", "85.5") and "ResNet-50" in erm["notes"]


def test_each_published_mean_is_that_of_its_targets():
    lists = [figures for row in published_rows() for figures in row.accuracy.values() if len(figures) > 1]
    assert len(lists) == 15 and all(abs(sum(each[:-1]) / len(each[:-1]) - each[-1]) < 0.08 for each in lists)


def test_a_dataset_without_published_rows(tmp_path, dbsharp):
    write_run(tmp_path / "run", {0: level(0.5)}, dataset="Folders")
    assert "only for" in dbsharp("table", "--input_dir", tmp_path, "--published", status=2).err
