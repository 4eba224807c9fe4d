"""`measure --test_set`."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY, coloured_tree, described, local_clip, local_network, rows

from domainbed_sharp import load_model, measure, open_run
from domainbed_sharp.data import reader
from domainbed_sharp.measures.measure import Effort
from domainbed_sharp.scripts.main import run

NETWORKS = {
    "plain": lambda root: {"backbone": "cnn", "lr": 0.01},
    "cached": lambda root: {"backbone": local_clip(root / "clip", 0), "tune": "last:1", "data_augmentation": False},
    "features": lambda root: {"frozen_features": local_network(root / "net", 0), "lr": 0.01},
}


@pytest.fixture(autouse=True)
def _roughly(monkeypatch):
    monkeypatch.setattr("domainbed_sharp.trained.further_sets.THOROUGH", Effort(1, 1))


def train(root, network, trials=1):
    hparams = json.dumps(NETWORKS[network](root) | {"image_size": 32, "batch_size": 4})
    flags = ["--engine=standalone", "--dataset=Folders", f"--data_dir={coloured_tree(root / 'data')}", "--bounds"]
    for trial in range(trials):
        own = ["--steps=9", "--checkpoint_freq=4", f"--trial_seed={trial}", f"--output_dir={root}/sweep/{trial}"]
        assert run(["train", *flags, f"--hparams={hparams}", *own]) == 0
    return root / "sweep"


def new_pictures(root):
    """Two of the four classes, whose places among their folders are not their numbers in the run."""
    for label, name in ((1, "dog"), (3, "house")):
        (root / name).mkdir(parents=True)
        for index in range(4 + label):
            pixels = np.random.default_rng(9 + index).integers(100, size=(20, 28, 3)) + 150 * (np.arange(3) == label)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.mark.parametrize("network", NETWORKS)
def test_every_run_is_scored_by_class_name_and_each_picture_is_read_once(
    network, dbsharp, no_pool, tmp_path, monkeypatch
):
    sweep, pictures = train(tmp_path, network, 2), sorted(new_pictures(tmp_path / "new").glob("*/*"))
    before = {path: path.read_bytes() for path in sweep.glob("*/*.jsonl")}
    opened, read = reader.opened, []
    with monkeypatch.context() as patch:
        patch.setattr(reader, "opened", lambda path, *more: read.append(str(path)) or opened(path, *more))
        assert (
            "2 runs measured"
            in dbsharp("measure", "--input_dir", sweep, "--bounds", "--test_set", f"v2={tmp_path}/new").out
        )
    assert read.count(str(pictures[5 + 2])) <= 2  # once to check it, and once for the model
    assert {path: path.read_bytes() for path in before} == before
    for folder in sweep.glob("[01]"):
        trained, stored = open_run(folder), {row["step"]: row for row in rows(folder / "test_sets.jsonl")}
        x = trained.preprocessing.batch(list(map(trained.preprocessing.picture, pictures)))
        y = torch.tensor([trained.classes.index(path.parent.name) for path in pictures])
        steps = {described(folder)["selected_step"]: "model_best.pkl", 8: "model.pkl"}
        assert stored.keys() == steps.keys() and described(folder)["test_sets"]["v2"]["size"] == 12
        for step, file in steps.items():
            model, row = load_model(folder / file), stored[step]
            assert row["accuracy"] == pytest.approx((model.predict(x).argmax(1) == y).float().mean().item())
            assert row["loss"] == pytest.approx(measure(model, [(x, y)], ["loss"])["loss"], rel=1e-2)
            assert row["classes"]["n"] == [0, 0, 5, 7] and row["adaptive_trace_n"] == 12


def test_what_is_refused_and_what_is_replaced(dbsharp, no_pool, tmp_path):
    folder, new = train(tmp_path, "features") / "0", new_pictures(tmp_path / "new")

    def measure(typed, *flags, status=0):
        printed = dbsharp("measure", "--input_dir", folder, "--bounds", "--test_set", typed, *flags, status=status)
        return printed.out + printed.err

    measure(f"v2={new}")
    first = rows(folder / "test_sets.jsonl")
    assert "1 already done" in measure(f"v2={shutil.copytree(new, tmp_path / 'copy')}")
    assert all("already stands for" in measure(f"{name}={new}", status=2) for name in ("b", "env0", "val"))
    assert "NAME=FOLDER" in measure(new, status=2) and "named after its class" in measure(f"x={new}/dog", status=2)
    assert "was trained or selected on 24 of the 24" in measure(f"seen={tmp_path}/data/b", status=1)
    (new / "dog").rename(new / "Dog")
    assert "Did you mean dog?" in measure(f"v3={new}", status=2)
    (new / "Dog").rename(new / "cat")
    assert "other pictures under the name v2" in measure(f"v2={new}", status=2)
    assert rows(folder / "test_sets.jsonl") == first and [*described(folder)["test_sets"]] == ["v2"]
    measure(f"v2={new}", "--overwrite", "--measures", "adaptive_worst")
    assert all(
        row["classes"]["n"] == [0, 5, 0, 7] and row["adaptive_worst"] for row in rows(folder / "test_sets.jsonl")
    )
    dbsharp("measure", "--input_dir", folder, "--bounds", "--measure_params", "classifier.*", "--overwrite")
    assert not any("adaptive_worst" in row for row in rows(folder / "test_sets.jsonl"))


def test_a_set_serves_the_datasets_of_a_sweep_that_have_its_classes(dbsharp, no_pool, tmp_path):
    sweep = train(tmp_path, "plain")
    dbsharp("train", *TINY, "--bounds", "--output_dir", sweep / "digits")
    printed = dbsharp("measure", "--input_dir", sweep, "--bounds", "--test_set", f"v2={new_pictures(tmp_path / 'v2')}")
    assert "v2 is left out for 1 run of" in printed.out and "1 run measured" in printed.out
    assert rows(sweep / "0/test_sets.jsonl") and not (sweep / "digits/test_sets.jsonl").exists()
    assert "--dataset" in dbsharp("table", "--input_dir", sweep, "--averages", "accuracy@v2", "--format=markdown").out
