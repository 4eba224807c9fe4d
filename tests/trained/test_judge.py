"""`predict --judge`, the stratified certificate, and the page for labelling."""

import csv
import io
import json

import numpy as np
import pytest
from support import coloured_tree, image_tree, in_browser, local_clip

from domainbed_sharp import bounds, open_run
from domainbed_sharp.scripts.main import run

ODD = '=<b>"é"'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = tmp_path_factory.mktemp("judged")
    for domain in coloured_tree(root / "data", count=15).iterdir():
        (domain / "house").rename(domain / ODD)
    image_tree(root / "other")
    hparams = json.dumps({"backbone": "cnn", "image_size": 8, "batch_size": 8, "lr": 0.01, "data_augmentation": False})
    runs = {"weak": ["--steps=1"], "strong": [], "other_trial": ["--trial_seed=1"]}
    runs["other_classes"] = ["--steps=1", f"--data_dir={root / 'other'}", "--holdout_fraction=0.4"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DBSHARP_CACHE", str(root / "cache"))
        for name, flags in runs.items():
            words = ["train", "--engine=standalone", "--dataset=Folders", f"--data_dir={root / 'data'}", "--steps=40"]
            assert run([*words, f"--hparams={hparams}", *flags, f"--output_dir={root / name}", "--bounds"]) == 0
    return root


@pytest.fixture
def predict(home, dbsharp, tmp_path):
    def call(model, *flags, status=0):
        printed = dbsharp(
            "predict",
            "--run",
            home / model,
            "--images",
            home / "data/a",
            "--output_dir",
            tmp_path,
            *flags,
            status=status,
        )
        return printed.out + printed.err

    return call


def table(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


def judged(folder):
    return next(row for row in json.loads((folder / "error.json").read_text())["bounds"] if row["bound"] == "judge")


def label_truly(folder):
    paths = [row["path"] for row in table(folder / "to_label.csv")]
    with (folder / "to_label.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((path, path.split("/")[-2]) for path in paths)])
    return paths


def expected_limit(paths, strata, predictions):
    wrong = {row["path"]: row["class"].lstrip("'") != row["path"].split("/")[-2] for row in predictions}
    parts = [[wrong[path] for path in paths if strata[path] == kind] for kind in (False, True)]
    sizes = [list(strata.values()).count(kind) for kind in (False, True)]
    return bounds.stratified(list(map(sum, parts)), list(map(len, parts)), sizes).value


def test_a_judge_estimates_the_error_and_tightens_the_limit(home, predict, dbsharp, tmp_path):
    printed = predict("weak", "--judge", home / "strong", "--to_label", 16)
    found, judge = table(tmp_path / "predictions.csv"), open_run(home / "strong")
    theirs = judge.predict([home / "data/a" / row["path"] for row in found]).argmax(1)
    assert [row["judge"].lstrip("'") for row in found] == [judge.classes[label] for label in theirs]
    strata, row = {each["path"]: each["judge"] != each["class"] for each in found}, judged(tmp_path)
    assert (row["value"], row["status"], "flag" in row) == (np.mean(list(strata.values())), "estimate", False)
    record = open_run(home / "weak").records[0]
    assert row["terms"]["source_loss"] == pytest.approx(1 - (record["env1_out_acc"] + record["env2_out_acc"]) / 2)
    assert "is no bound" in printed and "With 16 labels, expect" in printed

    paths = label_truly(tmp_path)
    kinds = [strata[path] for path in paths]
    assert (
        kinds not in (sorted(kinds), sorted(kinds)[::-1])
        and json.loads((tmp_path / ".sample.json").read_text())["format"] == 2
    )
    certificate = json.loads(dbsharp("certify", "--input_dir", tmp_path, "--format", "json").out)
    assert certificate["value"] > certificate["folder_value"] == expected_limit(paths, strata, found)
    weighted = np.average(
        [each["errors"] / each["labelled"] for each in certificate["strata"]],
        weights=[each["size"] for each in certificate["strata"]],
    )
    assert f"about {weighted:.0%} once" in certificate["sentence"]

    # Another model, with or without another judge, is certified on the old strata.
    for flags in ([], ["--judge", home / "weak"]):
        assert "keeps its sample" in predict("strong", *flags)
        certificate = json.loads(dbsharp("certify", "--input_dir", tmp_path, "--format", "json").out)
        assert certificate["folder_value"] == expected_limit(paths, strata, table(tmp_path / "predictions.csv"))


def test_labels_of_a_plain_sample_outlive_a_later_judge(home, predict, dbsharp, tmp_path):
    predict("weak", "--to_label", 10)
    label_truly(tmp_path)
    before = dbsharp("certify", "--input_dir", tmp_path).out
    assert "drawn without a judge" in predict("weak", "--judge", home / "strong")
    assert dbsharp("certify", "--input_dir", tmp_path).out == before


@pytest.mark.parametrize(
    ("model", "judge", "doubt"),
    [("strong", "weak", "no better"), ("weak", "other_trial", "trained on those"), ("weak", "weak", "no better")],
)
def test_a_doubtful_judge_is_flagged(home, predict, tmp_path, model, judge, doubt):
    assert doubt in predict(model, "--judge", home / judge, "--to_label", 5) and doubt in judged(tmp_path)["flag"]


def test_a_judge_with_other_classes_is_refused(home, predict):
    assert "other classes" in predict("weak", "--judge", home / "other_classes", status=2)
    assert "is neither" in predict("weak", "--judge", "nowhere", status=2)


def test_clip_judges_as_a_zero_shot_run_does(home, predict, dbsharp, tmp_path):
    clip = local_clip(tmp_path / "clip", 0)
    flags = "--engine", "standalone", "--dataset", "Folders", "--data_dir", home / "data", "--algorithm", "ZeroShot"
    dbsharp("train", *flags, "--hparams", json.dumps({"backbone": clip}), "--bounds", "--output_dir", tmp_path / "zero")
    found = []
    for judge in (clip, tmp_path / "zero"):
        predict("weak", "--judge", judge)
        found.append((table(tmp_path / "predictions.csv"), judged(tmp_path)["terms"]["judge_source_loss"]))
    assert found[0] == found[1]


def test_the_page_keeps_its_labels_and_saves_a_sheet_that_certify_reads(home, predict, dbsharp, tmp_path):
    predict("weak", "--judge", home / "strong", "--to_label", 6)
    page, classes = tmp_path / "to_label.html", open_run(home / "weak").classes
    truth = [classes.index(row["path"].split("/")[-2]) for row in table(tmp_path / "to_label.csv")]
    plain = page.read_bytes()
    predict("strong")
    assert page.read_bytes() == plain, "it shows something of the model"

    press = "key => dispatchEvent(new KeyboardEvent('keydown', {key}))"
    keys = ["4", "ArrowLeft", "Backspace", *(str(label + 1) for label in truth[:3])]
    state = "document.getElementById('place').textContent"
    shown = f"({keys}.forEach({press}), document.images[0].decode().then(() => {state} + document.body.innerText))"
    said = in_browser(page, shown)
    assert said.startswith("Picture 4 of 6; 3 labelled") and ODD in said

    clicks = f"{truth[3:5]}.forEach(index => document.querySelectorAll('#classes button')[index].click())"
    save = """new Promise(done => {
        HTMLAnchorElement.prototype.click = async function () {
            done(JSON.stringify(await (await fetch(this.href)).text()))};
        document.getElementById('save').click()})"""
    (tmp_path / "to_label.csv").write_text(json.loads(in_browser(page, f"({clicks}, {save})")))
    certificate = json.loads(dbsharp("certify", "--input_dir", tmp_path, "--format", "json").out)
    assert [row["label"].lstrip("'") for row in table(tmp_path / "to_label.csv")] == [
        *(classes[i] for i in truth[:5]),
        "",
    ]
    assert (certificate["blank"], certificate["missing"]) == (1, 0)
