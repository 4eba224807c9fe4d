"""Whatever is derived notices each of its inputs changing under the same name."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
from support import TINY, cells, described, image_tree, local_network, rows, same_state, saved_weights, warned
from torchvision import transforms

from domainbed_sharp import UserError, load_results, open_run
from domainbed_sharp.data import digits
from domainbed_sharp.data.features import FrozenFeatures
from domainbed_sharp.data.folders import Folders
from domainbed_sharp.host.builtin import BuiltIn
from domainbed_sharp.networks import timm_models

FOLDERS = ["--engine", "standalone", "--dataset", "Folders", "--steps", 3, "--holdout_fraction", 0.34, "--bounds"]


@pytest.fixture
def train(dbsharp, tmp_path):
    image_tree(tmp_path / "data")

    def call(name, *flags, status=0, **hparams):
        typed = json.dumps({"image_size": 12, "batch_size": 4} | (hparams or {"backbone": "cnn", "freeze_bn": True}))
        given = ["--data_dir", tmp_path / "data", "--hparams", typed, "--output_dir", tmp_path / "out" / name]
        return dbsharp("train", *FOLDERS, *given, *flags, status=status)

    return call


@pytest.fixture
def member(train, tmp_path):
    def call(draw, name="draw", seed=0):
        shutil.rmtree(tmp_path / f"out/{name}{draw}", ignore_errors=True)
        train(f"{name}{draw}", "--shared_start", "random", "--hparams_seed", draw, "--seed", seed + draw)

    return call


@pytest.fixture
def combine(member, dbsharp, tmp_path):
    for draw in range(3):
        member(draw)
    again = partial(dbsharp, "combine", "--input_dir", tmp_path / "out", "--method", "soup")
    again()
    assert "outdated" not in warned(tmp_path / "out")
    return again


def soup(tmp_path):
    (folder,) = tmp_path.glob("out/soup_*")
    return folder


def assert_made_again(combine, tmp_path, reason):
    assert reason in warned(tmp_path / "out")["outdated"]["cause"]
    printed = combine()
    assert "0 made, 1 made again" in printed.out and reason in printed.err
    assert "outdated" not in warned(tmp_path / "out") and "1 up to date" in combine().out
    assert list(load_results(tmp_path / "out")["algorithm"].unique()) == ["ERM", "ERM [soup]"]
    states = [saved_weights(path) for path in tmp_path.glob("out/*/model_best.pkl")]
    mean = torch.stack([state["classifier.weight"] for state in states]).mean(0)
    torch.testing.assert_close(saved_weights(soup(tmp_path) / "model.pkl")["classifier.weight"], mean)


def test_a_soup_whose_member_was_trained_again_is_flagged_everywhere(combine, member, dbsharp, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_sharp.results.report.page._figures", lambda *args: [])
    member(1, seed=50)
    out, reason, file = tmp_path / "out", "draw1 has changed", tmp_path / "file.png"
    commands = [[name] for name in ("collect_results", "table", "compare", "correlate", "hparams")]
    commands += [["report", "--output", tmp_path / "r.html"], ["plot", "curves", "--output", file]]
    commands = [[*each, "--input_dir", out] for each in commands] + [["sweep", "status", "--output_dir", out]]
    commands += [["predict", "--run", soup(tmp_path), "--images", tmp_path / "data/a", "--output_dir", tmp_path / "p"]]
    commands += [["landscape", "radius", "--run", soup(tmp_path), "--points", 2, "--output_dir", tmp_path / "l"]]
    for command in commands:
        assert reason in " ".join("".join(dbsharp(*command)).split()), command
    assert reason in (out / "results.txt").read_text() and reason in (tmp_path / "r.html").read_text()
    assert {key[2] for key, row in cells(dbsharp, out).items() if "outdated" in row["warnings"]} == {"ERM [soup]"}
    lines = dbsharp(
        "table", "--input_dir", out, "--format", "markdown", "--metrics", "accuracy", "loss"
    ).out.splitlines()
    assert ["**" in line for line in lines if line.startswith("| ERM")] == [True, False]
    assert_made_again(combine, tmp_path, reason)


def test_a_deleted_member(combine, tmp_path):
    shutil.rmtree(tmp_path / "out/draw2")
    assert_made_again(combine, tmp_path, "draw2 is gone")


def test_other_members_under_other_names(combine, member, tmp_path):
    for draw in range(3):
        shutil.rmtree(tmp_path / f"out/draw{draw}")
        member(draw, "new", seed=50)
    assert_made_again(combine, tmp_path, "draw0, draw1, draw2 are gone")


def test_corrected_labels_of_the_target(combine, member, tmp_path):
    for old, new in (("cat", "was"), ("dog", "cat"), ("was", "dog")):
        (tmp_path / "data/a" / old).rename(tmp_path / "data/a" / new)
    for draw in range(3):
        member(draw)
    assert "have changed" in warned(tmp_path / "out")["outdated"]["cause"] and "1 made again" in combine().out
    opened = open_run(soup(tmp_path))
    right = [opened.predict(x[None]).argmax().item() == y for x, y in opened.splits[0, "in"]]
    assert rows(soup(tmp_path) / "results.jsonl")[0]["env0_in_acc"] == sum(right) / len(right)
    assert "outdated" not in warned(tmp_path / "out")


def test_other_weights_behind_the_same_records(combine, tmp_path):
    saved = torch.load(tmp_path / "out/draw0/model_best.pkl")
    saved["model_dict"]["classifier.weight"][0, 0] += 1
    torch.save(saved, tmp_path / "out/draw0/model_best.pkl")
    assert_made_again(combine, tmp_path, "draw0 has changed")


def test_edited_code(combine, monkeypatch, tmp_path):
    shutil.rmtree(soup(tmp_path))
    for value, outcome in (("1", "1 made,"), ("1", "1 up to date"), ("2", "1 made again")):
        monkeypatch.setattr(BuiltIn, "code_fingerprints", lambda *args, value=value: {"accuracy": value})
        assert outcome in combine().out


def test_renaming_members_or_deleting_their_weights_outdates_nothing(combine, tmp_path):
    (tmp_path / "out/draw0").rename(tmp_path / "out/first")
    (tmp_path / "out/draw1/model_best.pkl").unlink()
    assert not {"outdated", "members"} & {*warned(tmp_path / "out")} and "1 up to date" in combine().out


def test_frozen_features_follow_the_weights_and_a_run_refuses_other_ones(train, dbsharp, tmp_path):
    spec = local_network(tmp_path / "net", 0)
    train("old", frozen_features=spec)
    first = open_run(tmp_path / "out/old").dataset[0].tensors[0]
    local_network(tmp_path / "net", 1)
    train("new", "--trial_seed", 1, frozen_features=spec)
    opened = open_run(tmp_path / "out/new")
    x = torch.stack([x for x, _ in opened.dataset.original[0]])
    torch.testing.assert_close(opened.dataset[0].tensors[0], timm_models.timm_network(spec, (3, 12, 12)).eval()(x))
    assert not torch.equal(opened.dataset[0].tensors[0], first)
    assert "different first weights" in warned(tmp_path / "out")["code"]["cause"]
    with pytest.raises(UserError, match="trained on other features"):
        open_run(tmp_path / "out/old").predict([tmp_path / "data/a/cat/0.png"])


def test_frozen_features_follow_a_transform_whose_name_stays(tmp_path):
    spec, root = local_network(tmp_path / "net", 0), image_tree(tmp_path / "data", "ab", count=1)

    def features(scale):
        dataset = Folders(str(root), [0], {"data_augmentation": False})
        dataset[0].transform.transforms.append(transforms.Lambda(lambda x: scale * x))
        return FrozenFeatures(dataset, spec, "cpu")[0].tensors[0]

    assert torch.equal(features(1), features(1)) and not torch.equal(features(1), features(2))


def test_a_local_backbone_gives_the_same_weights_first_and_second_in_a_process(train, dbsharp, tmp_path):
    spec = local_network(tmp_path / "net", 0)
    timm_models._described.clear()
    for name in ("first", "second"):
        train(name, backbone=spec)
    assert same_state(*(saved_weights(tmp_path / f"out/{name}/model.pkl") for name in ("first", "second")))
    config = json.loads((tmp_path / "net/config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0.1] * 3
    (tmp_path / "net/config.json").write_text(json.dumps(config))
    assert timm_models.Timm(spec[5:]).inputs().mean == [0.1] * 3
    flags = ["--engine", "standalone", "--datasets", "Folders", "--data_dir", tmp_path / "data", "--n_hparams", 1]
    flags += [
        "--hparams",
        json.dumps({"backbone": spec}),
        "--output_dir",
        tmp_path / "out",
        "--command_launcher",
        "dummy",
    ]
    assert f"the checkpoint of {spec} has changed" in dbsharp("sweep", "launch", *flags).err


def test_a_probed_head_is_shared_only_where_the_features_are_the_same(train, tmp_path):
    specs = [local_network(tmp_path / f"net{seed}", seed) for seed in range(2)]
    runs = enumerate([specs[0], specs[1], specs[0]])
    printed = [train(str(index), "--shared_start", "probe", frozen_features=spec).err for index, spec in runs]
    assert ["Probing" in text for text in printed] == [True, True, False]
    assert described(tmp_path / "out/0")["start"] == described(tmp_path / "out/2")["start"]


def test_one_changed_input_in_memory_is_noticed(dbsharp, tmp_path, monkeypatch):
    dbsharp("train", *TINY, "--bounds", "--output_dir", tmp_path / "run")
    dealt = copy.deepcopy(digits._dealt((0, 15, 30, 45, 60, 75)))
    dealt[2].tensors[0][1] *= -1
    monkeypatch.setattr(digits, "_dealt", lambda _: dealt)
    with pytest.raises(UserError, match="the domain 30 has changed"):
        open_run(tmp_path / "run").splits  # noqa: B018
    launch = ["sweep", "launch", "--engine", "standalone", "--output_dir", tmp_path, "--command_launcher", "dummy"]
    assert "the domain 30 has changed" in dbsharp(*launch).err


def test_measures_of_a_plain_run_that_was_trained_again(host, dbsharp, tmp_path):
    flags = ["--dataset", "RotatedMNIST5k", "--steps", 2, "--hparams", '{"backbone": "mlp"}', "--bounds"]
    (tmp_path / "plain").mkdir()
    for seed in range(2):
        dbsharp("train", *flags, "--seed", seed, "--output_dir", tmp_path / str(seed))
        for name in ("results.jsonl", "model.pkl", "done"):
            shutil.copy(tmp_path / str(seed) / name, tmp_path / "plain")
        assert ("outdated" in warned(tmp_path / "plain")) == bool(seed)
        assert "1 run measured" in dbsharp("measure", "--input_dir", tmp_path / "plain", "--bounds").out
    found, expected = (load_results(tmp_path / name)["kappa"].iloc[-1] for name in ("plain", "1"))
    assert found == pytest.approx(expected, 1e-5) and "outdated" not in warned(tmp_path / "plain")
