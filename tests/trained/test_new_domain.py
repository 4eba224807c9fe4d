"""`predict` and `certify`."""

import csv
import io
import json
import math
import os
import re
import shlex
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support import ROOT, TINY, described, few_photographs, fork_with, image_tree, python

from domainbed_sharp import open_run
from domainbed_sharp.bounds.concentration import clopper_pearson, hypergeometric_limit
from domainbed_sharp.scripts.main import run
from domainbed_sharp.trained.seen import Seen

CLASSES = ("007", "=cat", "Hot_dog", "Žaba")
NAMES = ["=1+1.png", "-2.png", "@a.png", " b.png", "c;=d.png", 'e,"f".png', "g\nh.png", "é/Ž.png", "I.png", "i.png"]
NAMES += [os.fsdecode(b"\xe9.png"), *(f"deep/er/{number}.JPG" for number in range(9))]
SMALL = ["--hparams", '{"backbone": "cnn", "image_size": 12, "batch_size": 4}', "--steps", 3, "--bounds"]


def table(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run on a user's own folders, new pictures with awkward names, and what `predict` made of them."""
    root = tmp_path_factory.mktemp("new_domain")
    image_tree(root / "data", classes=CLASSES, count=5)
    rng = np.random.default_rng(1)
    for name in NAMES:
        (root / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(9, 14, 3), dtype=np.uint8)).save(root / "new" / name)
    (root / "new/broken.png").write_text("no picture")
    (root / "new/notes.txt").touch()
    train = ["train", "--engine", "standalone", "--dataset", "Folders", "--data_dir", root / "data", *SMALL]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DBSHARP_CACHE", str(root / "cache"))
        for words in ([*train, "--output_dir", root / "run"], [*predicting(root, root / "out"), "--to_label", 15]):
            assert run(list(map(str, words))) == 0
    return root


def predicting(root, output):
    return ["predict", "--run", root / "run", "--images", root / "new", "--output_dir", output]


@pytest.fixture
def out(home, tmp_path):
    return shutil.copytree(home / "out", tmp_path / "out")


def test_predictions_are_the_models_and_every_file_is_accounted_for(home):
    found, opened = table(home / "out/predictions.csv"), open_run(home / "run")
    assert len(found) == len(NAMES) and not any(row[k][0] in "=+-@ " for row in found for k in ("path", "class"))
    reachable = [row for row in found if "\\" not in row["path"]]
    confidences, classes = opened.predict([home / "new" / row["path"] for row in reachable]).softmax(1).max(1)
    assert [row["class"].lstrip("'") for row in reachable] == [CLASSES[index] for index in classes]
    assert [float(row["confidence"]) for row in reachable] == pytest.approx(confidences.tolist(), abs=1e-5)
    summary = json.loads((home / "out/error.json").read_text())
    assert [each["path"] for each in summary["unreadable"]] == ["broken.png"] and summary["skipped"] == ["notes.txt"]
    values = {row["bound"]: row for row in summary["bounds"]}
    assert all(row["value"] is not None and row["observed"] is None for row in values.values())
    assert "binomial" not in values and values["atc"]["terms"]["n_target"] == len(NAMES)
    assert values["disagreement"]["terms"]["candidates"] == 2
    assert {row["label"] for row in table(home / "out/to_label.csv")} == {""}


def test_it_predicts_the_same_once_the_source_data_is_gone(home, dbsharp, tmp_path):
    (home / "data").rename(home / "moved")
    try:
        printed = dbsharp(*predicting(home, tmp_path)).out
        assert "cannot give" in printed and "disagreement" in printed and "--data_dir" in printed
        assert table(tmp_path / "predictions.csv") == table(home / "out/predictions.csv")
        assert "estimated at" in dbsharp(*predicting(home, tmp_path), "--data_dir", home / "moved").out
    finally:
        (home / "moved").rename(home / "data")


@pytest.mark.whole
def test_a_forks_own_transform_outlives_its_data(checkout, test_data, tmp_path):
    few_photographs(test_data, tmp_path / "data")
    env = fork_with(checkout, tmp_path / "fork", datasets="\ntransforms.Normalize.forward = lambda _, x: -3 * x\n")
    source = tmp_path / "fork/domainbed/datasets.py"
    source.write_text(source.read_text().replace("transforms.Resize((224,224)),", "transforms.CenterCrop(224),"))
    code = """
import shutil, sys, torch
from domainbed_sharp import open_run
from domainbed_sharp.scripts.main import run
assert run(sys.argv[2:]) == 0
(x, _), picture = open_run("run").dataset[0][0], open_run("run").dataset[0].samples[0][0]
picture = shutil.copy(picture, sys.argv[1])
shutil.rmtree("data")
print(torch.equal(open_run("run").predict([picture]), open_run("run").predict(x[None])))
"""
    train = ["train", "--dataset", "PACS", "--data_dir", "data", "--fast", *SMALL, "--output_dir", "run"]
    assert python("-c", code, tmp_path, *train, cwd=tmp_path, env=env).stdout.endswith("True\n")


def test_a_soup_and_an_ensemble_of_digits_take_pictures(dbsharp, tmp_path):
    for number in range(2):
        flags = ["--hparams_seed", number, "--bounds", "--output_dir", tmp_path / "sweep" / str(number)]
        dbsharp("train", *TINY, *flags)
    dbsharp("combine", "--input_dir", tmp_path / "sweep", "--method", "soup", "ensemble")
    x = torch.stack([open_run(tmp_path / "sweep/0").dataset[0][index][0] for index in range(9)])
    for index, digit in enumerate(x):
        Image.fromarray((255 * digit[0]).round().byte().numpy()).save(tmp_path / f"{index}.png")
    for folder in (tmp_path / "sweep").glob("*_*"):
        dbsharp("predict", "--run", folder, "--images", tmp_path, "--output_dir", tmp_path / folder.name)
        found = [float(row["confidence"]) for row in table(tmp_path / folder.name / "predictions.csv")]
        assert found == pytest.approx(open_run(folder).predict(x).softmax(1).amax(1).tolist(), abs=1e-5)
        bound = next(
            r
            for r in json.loads((tmp_path / folder.name / "error.json").read_text())["bounds"]
            if r["bound"] == "disagreement"
        )
        assert bound["terms"]["candidates"] == 16
    assert (
        "is a sweep"
        in dbsharp("predict", "--run", tmp_path / "sweep", "--images", tmp_path, "--output_dir", tmp_path, status=2).err
    )


def labelled(out, wrong=2):
    """The sampled paths with the model's own answers, but for the first few."""
    answers = {row["path"]: row["class"].lstrip("'") for row in table(out / "predictions.csv")}
    paths = [row["path"] for row in table(out / "to_label.csv")]
    return [[path, CLASSES[CLASSES.index(answers[path]) - (index < wrong)]] for index, path in enumerate(paths)]


def save(out, lines, encoding="utf-8", header=("path", "label"), **dialect):
    with (out / "to_label.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *lines])


def certified(dbsharp, out):
    return json.loads(dbsharp("certify", "--input_dir", out, "--format", "json").out)


def unsplit(path):
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([path, ""])
    return line.getvalue()


SAVED = {
    "plain": lambda lines: {"lines": lines},
    "semicolons and a mark": lambda lines: {"lines": lines, "encoding": "utf-8-sig", "delimiter": ";"},
    "UTF-16 with tabs": lambda lines: {"lines": lines, "encoding": "utf-16", "delimiter": "\t"},
    "other case, stray spaces": lambda lines: {
        "lines": [[f"{path} ", f"\u00a0{label.upper().replace('_', ' ')} "] for path, label in lines],
        "header": ["Path ", " LABEL"],
    },
    "sorted, with empty rows": lambda lines: {"lines": [row for line in sorted(lines) for row in (line, ["", ""], [])]},
    "numbers and apostrophes": lambda lines: {
        "lines": [[p, {"007": "7", "=cat": "'=cat"}.get(c, c)] for p, c in lines]
    },
    "a title, and other columns": lambda lines: {
        "lines": [["n", "label", "path", "notes"], *([n, c, p, "sure?"] for n, (p, c) in enumerate(lines))],
        "header": ["My labels", "May"],
    },
    "never split at the comma": lambda lines: {
        "lines": [[unsplit(path), label] for path, label in lines],
        "header": ["path,label", ""],
        "delimiter": ";",
    },
    "a repeated row": lambda lines: {"lines": lines + lines[:1]},
    "a translated header and a total": lambda lines: {"lines": [*lines, ["total", 40]], "header": ["Pfad", "Klasse"]},
    "notes of two lines": lambda lines: {"lines": [[*line, "hard,\n\nbut sure\n"] for line in lines]},
    "a million empty rows": lambda lines: {"lines": [*lines[:4], *[["", ""]] * 10**6, *lines[4:]]},
    "empty columns": lambda lines: {"lines": [line + [""] * 16_000 for line in lines]},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_sheet_gives_the_same_however_it_is_saved(dbsharp, out, how):
    save(out, **SAVED[how](labelled(out)))
    found = certified(dbsharp, out)
    assert (found["n"], found["errors"], found["delta"], found["notes"]) == (15, 2, 0.05, [])
    assert found["value"] == pytest.approx(stats.beta.isf(0.05, 3, 13)) and found["folder_value"] == 5 / 20


def test_every_awkward_name_comes_back(home, dbsharp, tmp_path):
    dbsharp(*predicting(home, tmp_path), "--to_label", 500)
    save(tmp_path, labelled(tmp_path, wrong=3), delimiter=";")
    assert (certified(dbsharp, tmp_path)["folder_value"], certified(dbsharp, tmp_path)["n"]) == (3 / 20, 20)


def test_skipping_cannot_improve_the_certificate(dbsharp, out):
    assert certified(dbsharp, out)["value"] == 1 and "has no label" in certified(dbsharp, out)["notes"][0]
    first, _, *others = labelled(out)
    save(out, [])
    assert certified(dbsharp, out)["missing"] == 15
    save(out, [[first[0], " "], *others])
    found = certified(dbsharp, out)
    assert (found["n"], found["errors"], found["blank"], found["missing"]) == (15, 2, 1, 1)
    assert dbsharp("certify", "--input_dir", out).out.count("count as errors") == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda lines: [*lines[:2], [lines[2][0], "hotdgo"]],
            "Row 4 has the label 'hotdgo', and the nearest class is 'Hot_dog'",
        ),
        (lambda lines: [*lines, ["easy.png", "007"]], "Row 17 labels 'easy.png', which is not in the sample"),
        (lambda lines: [[lines[0][0], name] for name in CLASSES[:2]], "Keep one"),
        (lambda lines: [["a", "b"]], "names none of the sampled pictures"),
        (lambda lines: [[path, "", label] for path, label in lines], "is empty, and column 3 holds classes"),
        (lambda lines: [[row, "b"] for row in range(200_000)], "Is it the right file?"),
        (lambda lines: [list(range(100_000))], "Is it the right file?"),
    ],
)
def test_mistakes_in_a_sheet_are_named(dbsharp, out, edit, message):
    save(out, edit(labelled(out)))
    assert message in dbsharp("certify", "--input_dir", out, status=2).err


def test_an_open_quote_and_another_encoding_are_named_once(dbsharp, out):
    lines = [line for line in labelled(out) if line[0].startswith("deep")]
    text = "".join(f"{path},{label},\n" for path, label in [("path", "label"), *lines])
    (out / "to_label.csv").write_text(text.replace(",\ndeep", ',"sure?\ndeep', 2).replace('"sure?', "", 1))
    assert "Row 2 of" in dbsharp("certify", "--input_dir", out, status=2).err
    save(out, [[path, "Žaba"] for path, _ in lines], "cp1252")
    assert dbsharp("certify", "--input_dir", out, status=2).err.count("not UTF-8") == 1


def test_typed_labels_are_never_overwritten(home, dbsharp, out):
    save(out, labelled(out))
    typed = (out / "to_label.csv").read_bytes()
    assert "keeps its sample" in dbsharp(*predicting(home, out), "--to_label", 15).out
    for flags in (["--seed", 1], ["--to_label", 16]):
        refusal = dbsharp(*predicting(home, out), *flags, status=2).err
        assert "its own share of δ" in refusal
    dbsharp(*shlex.split(refusal.partition("Run: dbsharp ")[2]))
    second = certified(dbsharp, out.with_name("out_2"))
    assert (second["n"], second["delta"]) == (16, 0.025) and "92.5% confidence" in refusal
    assert (out / "to_label.csv").read_bytes() == typed and certified(dbsharp, out)["errors"] == 2
    (out / "predictions.csv").write_text("path,class,confidence,my label\n")
    assert "someone has typed" in dbsharp(*predicting(home, out), status=2).err


@pytest.mark.parametrize(
    "name", ["classes.txt", "error.json", "predictions.csv", "to_label.csv", "to_label.html", "mistakes.html"]
)
def test_a_users_file_is_refused_before_any_work(home, dbsharp, tmp_path, monkeypatch, name):
    monkeypatch.setattr("domainbed_sharp.trained.new_domain.predicting.predict_pictures", None)
    (out := tmp_path / "out").mkdir()
    (out / name).write_text('{"mine": 1}')
    assert name in dbsharp(*predicting(home, out), "--images", home / "data/a", "--to_label", 3, status=2).err
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: '{"mine": 1}'}


def test_only_its_own_files_are_removed(home, dbsharp, tmp_path):
    mine = [tmp_path / name for name in ("classes.txt", "to_label.html", "to_label.csv", ".lock")]
    for path in mine:
        path.write_text("mine")
    printed = dbsharp(*predicting(home, tmp_path), "--images", home / "data/a").out
    assert "accuracy is" in printed and "estimated at" not in printed and "--to_label" not in printed
    page = (tmp_path / "mistakes.html").read_text()
    dbsharp(*predicting(home, tmp_path))
    assert not (tmp_path / "mistakes.html").exists()
    (tmp_path / "mistakes.html").write_text(page + "my notes")
    dbsharp(*predicting(home, tmp_path))
    assert (tmp_path / "mistakes.html").exists() and {path.read_text() for path in mine} == {"mine"}


def test_the_models_own_pictures_are_scored_but_get_no_bound_and_no_certificate(home, dbsharp, tmp_path):
    for index, path in enumerate((home / "data/b").rglob("*.png")):
        (tmp_path / "copy" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(tmp_path / "copy" / path.parent.name / f"renamed{index}.bmp")
    words = [*predicting(home, tmp_path / "out"), "--images", tmp_path / "copy"]
    assert "trained or selected on 20 of the 20 pictures" in dbsharp(*words, "--to_label", 5, status=2).err
    printed = dbsharp(*words).out
    assert "trained or selected on 20 of the 20 pictures" in printed
    summary = json.loads((tmp_path / "out/error.json").read_text())
    assert {row["value"] for row in summary["bounds"]} == {None} and "accuracy" in summary["scores"]
    assert "at most" not in printed and "--to_label" not in printed

    # A sample that an earlier release drew has not been checked.
    with mock.patch("domainbed_sharp.trained.new_domain.predicting.seen_among", return_value=Seen()):
        dbsharp(*words, "--to_label", 5)
    record = tmp_path / "out/.sample.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"cautions": None}))
    assert "a certificate would be too good" in dbsharp("certify", "--input_dir", tmp_path / "out", status=2).err


def test_a_few_copies_are_counted_beside_the_certificate(home, dbsharp, tmp_path):
    shutil.copy(home / "data/c/007/1.png", shutil.copytree(home / "new", tmp_path / "new") / "copy.png")
    dbsharp(*predicting(home, tmp_path / "out"), "--images", tmp_path / "new", "--to_label", 3)
    assert re.search(
        "on 1 of the 22 .*copy.png, which equals .*c/007/1.png", certified(dbsharp, tmp_path / "out")["notes"][0]
    )


@pytest.fixture
def own(home, dbsharp, tmp_path):
    """A copy of the run and the pictures that a test may change, with a labelled sample."""
    for name in ("run", "new"):
        shutil.copytree(home / name, tmp_path / name)
    dbsharp(*predicting(tmp_path, tmp_path / "out"), "--to_label", 8, "--delta", 0.01, "--seed", 3)
    save(tmp_path / "out", labelled(tmp_path / "out"))
    return tmp_path


def repaint(paths):
    for index, path in enumerate(paths):
        Image.new("RGB", (9, 9), (9 * index, 0, 0)).save(path)


def test_labels_do_not_pass_to_other_pictures_of_the_same_names(own, dbsharp):
    before = {path: path.read_bytes() for path in (own / "out").iterdir()}
    shutil.copytree(own / "new", own / "others")
    repaint(own / "others" / name for name in NAMES)
    printed = dbsharp(*predicting(own, own / "out"), "--images", own / "others", status=2).err
    assert "and 5 more have changed" in printed and before == {path: path.read_bytes() for path in before}
    assert certified(dbsharp, own / "out")["errors"] == 2


@pytest.mark.parametrize("sampled", [True, False])
def test_one_changed_picture_is_noticed_by_both_commands(own, dbsharp, sampled):
    paths = {row["path"] for row in table(own / "out/to_label.csv")}
    name = next(name for name in NAMES[-9:] if (name in paths) == sampled)
    repaint([own / "new" / name])
    refusal = dbsharp(*predicting(own, own / "out"), status=2).err
    if sampled:
        assert f"{name} has changed" in refusal
        assert f"{name} has changed" in dbsharp("certify", "--input_dir", own / "out", status=2).err
    else:
        assert "outside its sample" in refusal and "as it was then" in certified(dbsharp, own / "out")["notes"][0]


def test_a_moved_folder_keeps_its_labels_its_delta_and_its_seed(own, dbsharp):
    (own / "new").rename(own / "moved")
    before = certified(dbsharp, own / "out")
    assert "keeps its sample" in dbsharp(*predicting(own, own / "out"), "--images", own / "moved").out
    assert certified(dbsharp, own / "out") == before | {"images": str(own / "moved")}
    assert before["value"] == pytest.approx(stats.beta.isf(0.01, 3, 6))
    assert {row["delta"] for row in json.loads((own / "out/error.json").read_text())["bounds"]} == {0.01}


def test_a_model_that_was_trained_again_must_answer_again(own, dbsharp):
    saved = torch.load(own / "run/model.pkl")
    saved["model_dict"]["classifier.bias"][0] += 100
    torch.save(saved, own / "run/model.pkl")
    assert "model.pkl has changed" in dbsharp("certify", "--input_dir", own / "out", status=2).err
    dbsharp(*predicting(own, own / "out"))
    wrong = sum(row["label"] != CLASSES[0] for row in table(own / "out/to_label.csv"))
    assert certified(dbsharp, own / "out")["errors"] == wrong


@pytest.mark.parametrize(("k", "n", "population"), [(0, 5, 12), (2, 8, 30), (7, 7, 9), (3, 10, 10)])
def test_the_hypergeometric_limit_against_counting(k, n, population):
    def tail(wrong):
        return sum(math.comb(wrong, i) * math.comb(population - wrong, n - i) for i in range(k + 1)) / math.comb(
            population, n
        )

    assert hypergeometric_limit(k, n, population, 0.05) == max(w for w in range(population + 1) if tail(w) > 0.05)


@pytest.mark.parametrize(("rate", "population", "n"), [(0.03, 400, 75), (0.3, 100, 50), (0.6, 2000, 30)])
def test_both_limits_cover_in_simulation(rate, population, n):
    rng = np.random.default_rng(0)
    folders = rng.random((4000, population)) < rate
    seen = folders[:, :n].sum(1)
    domain = np.array([clopper_pearson(k, n, 0.05) for k in range(n + 1)])[seen]
    own = np.array([hypergeometric_limit(k, n, population, 0.05) for k in range(n + 1)])[seen]
    assert (domain >= rate).mean() >= 0.945 and (own >= folders.sum(1)).mean() >= 0.945
    assert (own / population).mean() < domain.mean()


@pytest.mark.whole
def test_a_probed_miro_is_combined_drawn_and_predicts_on_a_pretend_gpu(host, test_data, tmp_path):
    few_photographs(test_data, tmp_path)
    (tmp_path / "commands.py").write_text("""
import glob, json, timm
from domainbed_sharp.scripts.main import run
create = timm.create_model
timm.create_model = lambda name, pretrained, **named: create(name, **named)
hparams = json.dumps({"backbone": "timm:test_resnet", "image_size": 16, "batch_size": 2}, separators=",:")
train = f"train --dataset PACS --data_dir . --algorithm MIRO --fast --steps 2 --shared_start probe --hparams {hparams}"
for seed in range(2):
    assert run(f"{train} --bounds atc --hparams_seed {seed} --seed {seed} --output_dir out/{seed}".split()) == 0
assert run("combine --input_dir out --method ensemble greedy_soup --bn_batches 1".split()) == 0
for kind in ("line --run out/0 out/1", "plane --run out/0 --bn_batches 1"):
    assert run(f"landscape {kind} --points 2 --output_dir drawn".split()) == 0
for folder in glob.glob("out/*_*"):
    assert run(f"predict --run {folder} --images PACS/photo --output_dir predicted".split()) == 0
""")
    printed = python(ROOT / "tests/pretend_cuda.py", "commands", cwd=tmp_path, env={"PYTHONPATH": "."})
    assert printed.stdout.count("classified 6 pictures") == 2
    assert described(next(tmp_path.glob("out/ensemble*")))["execution"]["device"] == "cuda"
