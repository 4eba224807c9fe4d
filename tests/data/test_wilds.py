"""WILDS's official protocol, on small folders that its package opens."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import cells, rows

from domainbed_sharp import load_results
from domainbed_sharp.data import DATASETS
from domainbed_sharp.results import select

HPARAMS = {"backbone": "cnn", "image_size": 8, "batch_size": 8, "lr": 0.02, "data_augmentation": False}
SCORES = {"Camelyon17": ("accuracy", "acc_avg"), "FMoW": ("worst_group_accuracy", "acc_worst_region")}
SCORES["IWildCam"] = "macro_f1", "F1-macro_all"


def write(root, version, tables, names, labels):
    """Pictures whose colour tells their label, though not reliably."""
    generator = np.random.default_rng(0)
    for name, label in zip(names, labels, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        colour = generator.integers(150, size=3) + 90 * (np.arange(3) == label)
        Image.new("RGB", (8, 8), tuple(colour.tolist())).save(root / name)
    (root / f"RELEASE_v{version}.txt").touch()
    for name, table in tables.items():
        pd.DataFrame(table).to_csv(root / name)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, n, generator = tmp_path_factory.mktemp("wilds"), 240, np.random.default_rng(1)
    index, y = np.arange(n), generator.choice(3, n, p=[0.6, 0.3, 0.1])
    center = index % 5
    table = {"patient": [f"{c:03}" for c in center], "node": 0, "x_coord": index, "y_coord": 0, "tumor": y % 2}
    table |= {"slide": index % 10, "center": center, "split": (index % 4 == 0).astype(int)}
    names = [f"patches/patient_{c:03}_node_0/patch_patient_{c:03}_node_0_x_{i}_y_0.png" for i, c in enumerate(center)]
    write(root / "camelyon17_v1.0", "1.0", {"metadata.csv": table}, names, y % 2)

    years = generator.choice([2004, 2008, 2010, 2012, 2014, 2016], n)
    table = {"split": generator.choice(["train", "val", "test", "seq"], n, p=[0.3, 0.3, 0.35, 0.05])}
    table |= {"timestamp": [f"{year}-03-01T10:00:00{'.25' * (i % 2)}Z" for i, year in enumerate(years)]}
    table |= {
        "category": np.array(["airport", "barn", "zoo"])[y],
        "country_code": generator.choice(["FRA", "KEN", "XXX"], n),
    }
    regions = {"alpha-3": ["FRA", "KEN"], "region": ["Europe", "Africa"]}
    tables = {"rgb_metadata.csv": table, "country_code_mapping.csv": regions}
    write(root / "fmow_v1.1", "1.1", tables, [f"images/rgb_img_{i}.png" for i in index], y)

    camera = index % 40
    split = np.where(
        camera < 26, generator.choice(["train", "train", "id_val", "id_test"], n), np.where(camera < 33, "val", "test")
    )
    table = {"split": split, "location_remapped": camera, "sequence_remapped": index, "y": y}
    table |= {"datetime": "2013-06-05 05:44:19.000", "filename": [f"{i}.jpg" for i in index]}
    write(root / "iwildcam_v2.0", "2.0", {"metadata.csv": table}, [f"train/{i}.jpg" for i in index], y)
    return root


@pytest.fixture
def group_means(monkeypatch):
    """The package's `eval` takes them from torch_scatter, which has to be compiled."""

    def scatter(src, index, dim_size, reduce):
        return src.new_zeros(dim_size).scatter_reduce(0, index, src, reduce, include_self=False)

    monkeypatch.setitem(sys.modules, "torch_scatter", SimpleNamespace(scatter=scatter))


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("engine", ["standalone", "domainbed"])
def test_the_score_is_the_packages(request, data, group_means, dbsharp, tmp_path, name, engine):
    if engine == "domainbed":
        request.getfixturevalue("host")
    flags = [
        "--engine",
        engine,
        "--dataset",
        name,
        "--data_dir",
        data,
        "--hparams",
        json.dumps(HPARAMS),
        "--bounds",
        "binomial",
    ]
    dbsharp(
        "train",
        *flags,
        "--steps",
        13,
        "--checkpoint_freq",
        3,
        "--trial_seed",
        4,
        "--output_dir",
        run := tmp_path / "run",
    )
    dbsharp("predict", "--run", run, "--leaderboard", "--output_dir", tmp_path / "files")
    package, (ours, theirs), found = DATASETS[name].package_dataset(str(data)), SCORES[name], {}
    for split in set(package.split_dict) - {"train"}:
        (file,) = tmp_path.glob(f"files/{package.dataset_name}_split:{split}_seed:4*.csv")
        subset = package.get_subset(split)
        predicted = torch.tensor([int(line) for line in file.read_text().splitlines()])
        found[split] = package.eval(predicted, subset.y_array, subset.metadata_array)[0][theirs]
    frame = load_results(run)
    assert frame[f"ood_{ours}"].max() == pytest.approx(found["val"]) and frame[f"ood_{ours}"].nunique() > 1
    table = cells(dbsharp, run, "--selection", "ood", "--metrics", ours)
    assert [float(cell["mean"]) for cell in table.values()] == pytest.approx([found["test"]] * 2)
    if name != "Camelyon17":  # whose hospitals are evaluated one by one
        assert select(frame, "ood")[f"val_{ours}"].item() == pytest.approx(found["id_val"])
    trained = sum(
        row["n"]
        for row in rows(run / "sharpness.jsonl")
        if (row["step"], row["role"], row["split"]) == (0, "source", "in")
    )
    assert trained == len(package.get_subset("train"))
    caption = dbsharp("table", "--input_dir", run, "--selection", "ood", "--format", "markdown").out
    assert "official splits" in caption and ("validation domains, by" in caption) == (ours != "accuracy")


def test_other_targets_and_missing_data_are_refused(data, dbsharp, tmp_path):
    flags = [
        "--engine",
        "standalone",
        "--dataset",
        "Camelyon17",
        "--hparams",
        json.dumps(HPARAMS),
        "--output_dir",
        tmp_path / "run",
    ]
    assert "official protocol" in dbsharp("train", *flags, "--data_dir", data, "--test_envs", 0, status=2).err
    assert "download=True" in dbsharp("train", *flags, "--data_dir", tmp_path, status=2).err
    assert not list(tmp_path.glob("camelyon*"))
