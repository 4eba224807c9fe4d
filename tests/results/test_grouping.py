"""Which runs share a row, and that every run is counted or named."""

import csv
import io
import json
import random
import shutil
from itertools import product

import pytest
from support import cells, level, write_run

from domainbed_sharp import UserError, load_results
from domainbed_sharp.job.seeds import seed_hash
from domainbed_sharp.results import compare

DEFAULTS = {"lr": 0.001, "freeze_bn": False, "weight_decay": 0.0}
FAST = {"engine": "domainbed", "fast": True, "data_path": 2, "in_memory": False}


def search(
    root, trials=(0,), draws=(0,), envs=(0, 1, 2), algorithm="ERM", defaults=None, typed=None, name="", seed=0, **more
):
    """A made-up random search over `lr`, as DomainBed would record it."""
    for trial, draw, env in product(trials, draws, envs):
        drawn = {"lr": random.Random(f"{draw} {trial}").random()} if draw else {}
        generator = random.Random(f"{algorithm}{name}{seed} {trial} {draw} {env}")
        steps = {s: [(generator.uniform(0.6, 1), generator.uniform(0.6, 1)) for _ in range(3)] for s in (0, 100, 200)}
        args = {"dataset": "ColoredMNIST", "algorithm": algorithm, "trial_seed": trial, "hparams_seed": draw}
        args |= {"test_envs": [env], "seed": seed_hash("ColoredMNIST", algorithm, [env], draw, trial)}
        args |= {
            "hparams": json.dumps(typed) if typed else None,
            "resolved": DEFAULTS | (defaults or {}) | drawn | (typed or {}),
        }
        write_run(root / f"{algorithm}{name}-{trial}-{draw}-{env}", steps, **args | more)


def sizes(root):
    return load_results(root).groupby("algorithm", sort=False)["run"].nunique().to_dict()


def kinds(root):
    return {warning["kind"] for warning in load_results(root).attrs["warnings"]}


@pytest.mark.parametrize("draws", [(0,), (0, 1, 2)])
@pytest.mark.parametrize(
    ("changed", "labels"),
    [
        ({"lr": 1e-6}, ["ERM [lr=1e-06]", "ERM [lr=0.001]"]),
        ({"freeze_bn": True}, ["ERM [freeze_bn=false]", "ERM [freeze_bn=true]"]),
    ],
)
@pytest.mark.parametrize("trial", [0, 1])
def test_a_changed_default_gives_two_whole_rows(tmp_path, draws, changed, labels, trial):
    search(tmp_path / "a", draws=draws)
    search(tmp_path / "b", [trial], draws, defaults=changed, name="later")
    frame = load_results([tmp_path / "a", tmp_path / "b"])
    assert frame.groupby("algorithm", sort=False)["run"].nunique().to_dict() == dict.fromkeys(labels, 3 * len(draws))
    assert list(frame["algorithm"].unique()) == labels and not frame.attrs["warnings"]
    assert frame.groupby("algorithm")["run"].agg(lambda runs: runs.str.contains("later").nunique()).max() == 1


def test_a_default_that_changed_within_one_search(tmp_path):
    search(tmp_path, draws=(0, 1, 2, 3), envs=[0])
    search(tmp_path, draws=(0, 1), envs=[1])
    search(tmp_path, draws=(2, 3), envs=[1], defaults={"weight_decay": 0.1})
    assert sizes(tmp_path) == {"ERM [weight_decay=0]": 6, "ERM [weight_decay=0.1]": 2}


def test_our_own_runs_show_a_changed_range_and_a_changed_constant_in_any_draw(tmp_path):
    search(tmp_path, [0], [1], description={"search": {"lr": "a"}})
    search(tmp_path, [1], [1], description={"search": {"lr": "b"}})
    search(tmp_path, [0], [2], description={"search": {"lr": "a"}}, defaults={"freeze_bn": True})
    assert list(sizes(tmp_path).values()) == [3, 3, 3]


@pytest.mark.parametrize(
    "spelt", [{"checkpoint_freq": 100}, {"steps": 201}, {"typed": {"freeze_bn": False}}, {"uda_holdout_fraction": 0.0}]
)
def test_a_default_that_is_spelt_out_is_no_difference(tmp_path, spelt):
    search(tmp_path, [0], (0, 1))
    search(tmp_path, [1], (0, 1), **spelt)
    assert sizes(tmp_path) == {"ERM": 12} and not kinds(tmp_path)


def test_fixing_a_searched_value_at_its_default_is_one(tmp_path):
    search(tmp_path, [0], (0, 1))
    search(tmp_path, [0], (0, 1), typed={"lr": 0.001}, name="fixed")
    assert sizes(tmp_path) == {"ERM [lr=0.001]": 6, "ERM [lr=default]": 6}


def test_a_stray_seed_leaves_the_sweeps_row_whole(dbsharp, tmp_path):
    search(tmp_path, (0, 1))
    search(tmp_path, envs=[1], name="stray")
    path = tmp_path / "ERMstray-0-0-1/results.jsonl"
    path.write_text(path.read_text().replace(str(seed_hash("ColoredMNIST", "ERM", [1], 0, 0)), "5"))
    assert sizes(tmp_path) == {"ERM": 6, "ERM [seed=5]": 1} and kinds(tmp_path) == {"seed"}
    assert cells(dbsharp, tmp_path)["iid", "ColoredMNIST", "ERM", "Avg", "accuracy"]["n"] == "2"


def test_rows_are_sorted_by_value(tmp_path):
    for rho in (10, 0.5, 2):
        search(tmp_path, algorithm="SAM", typed={"sam_rho": rho}, name=rho)
    assert list(sizes(tmp_path)) == ["SAM [sam_rho=0.5]", "SAM [sam_rho=2]", "SAM [sam_rho=10]"]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"code": "b"}, "code"),
        ({"execution": FAST | {"device": "cuda"}}, "device"),
        ({"execution": FAST | {"device": "cpu", "loop": "script"}}, None),
    ],
)
def test_code_and_device_warn_and_the_loop_does_not(tmp_path, change, kind):
    description = {
        "job": {"steps": 201},
        "fast": True,
        "code": "a",
        "execution": FAST | {"device": "cpu", "loop": "native"},
    }
    search(tmp_path, [0], description=description)
    search(tmp_path, [1], description=description | change)
    assert sizes(tmp_path) == {"ERM": 6} and kinds(tmp_path) == {kind} - {None}


def test_other_data_is_kept_apart_and_never_paired(tmp_path):
    for algorithm, classes in (("ERM", ["cat", "dog"]), ("SAM", ["cat", "dog", "cow"])):
        search(tmp_path, algorithm=algorithm, description={"classes": classes, "data": {"sizes": [9, 9, 9]}})
    frame = load_results(tmp_path)
    assert all("classes" in label for label in frame["algorithm"]) and "cow" in frame.attrs["warnings"][0]["cause"]
    with pytest.raises(UserError, match="its data"):
        compare(frame)


def test_a_record_with_a_gap_in_its_environments_counts_as_in_domainbed(dbsharp, tmp_path):
    args = {"dataset": "RotatedMNIST", "algorithm": "ERM", "test_envs": [5], "trial_seed": 0, "hparams_seed": 0}
    record = {f"env{env}_{split}_acc": 0.6 for env in (0, 5) for split in ("in", "out")} | {"args": args, "step": 0}
    (tmp_path / "results.jsonl").write_text(json.dumps(record))
    (tmp_path / "done").touch()
    assert cells(dbsharp, tmp_path)["iid", "RotatedMNIST", "ERM", "75", "accuracy"]["mean"] == "0.6"
    dbsharp("report", "--input_dir", tmp_path, "--output", tmp_path / "report.html")


def test_a_sweep_that_was_published_without_done_files(dbsharp, tmp_path):
    search(tmp_path, steps=201, done=False)
    search(tmp_path, [1], envs=[0], steps=301, done=False)
    printed = json.loads(dbsharp("collect_results", "--input_dir", tmp_path, "--format", "json").out)
    assert any("`done`" in note for note in printed["notes"]) and sizes(tmp_path) == {"ERM": 3}
    assert [warning["kind"] for warning in printed["warnings"]] == ["unfinished"]


def test_logs_of_the_swad_repository_are_named(dbsharp, tmp_path):
    (tmp_path / "results.jsonl").write_text('{"args": {"test_envs": null}, "step": 0, "test_in": 1, "train_out": 1}')
    assert "khanrc/swad" in dbsharp("collect_results", "--input_dir", tmp_path, status=2).err


@pytest.mark.parametrize("n_envs", [3, 4])
def test_single_source_runs_give_a_table_of_source_by_target(dbsharp, tmp_path, n_envs):
    for source in range(n_envs):
        steps = {0: [(0.1 * (1 + source) + 0.01 * env, 0.9) for env in range(n_envs)], 1: level(0.2, 0.8, 0, n_envs)}
        write_run(tmp_path / str(source), steps, dataset="D", test_envs=[e for e in range(n_envs) if e != source])
    found = {
        key[2:4]: float(row["mean"]) for key, row in cells(dbsharp, tmp_path).items() if key[::4] == ("iid", "accuracy")
    }
    assert found["ERM [source=1]", "2"] == pytest.approx(0.22) and ("ERM [source=1]", "1") not in found
    assert found["ERM [source=0]", "Avg"] == pytest.approx(0.1 + 0.005 * n_envs) and len(found) == n_envs**2
    assert not kinds(tmp_path)


def test_odd_names_of_domains_stay_readable(dbsharp, tmp_path):
    names = ["Łódź", "Avg", "two\nlines", "caf\udce9"]
    for env in range(4):
        write_run(tmp_path / str(env), {0: level(0.5, env=env)}, description={"environments": names}, test_envs=[env])
    shown = ["Łódź", "Avg (domain 1)", r"two\nlines", r"caf\xe9"]
    assert [key[3] for key in cells(dbsharp, tmp_path) if key[::4] == ("iid", "accuracy")] == [*shown, "Avg"]
    assert "Łódź" in dbsharp("collect_results", "--input_dir", tmp_path, "--format", "latex").out
    assert all(name in dbsharp("collect_results", "--input_dir", tmp_path).out for name in shown)
    dbsharp("report", "--input_dir", tmp_path, "--output", tmp_path / "report.html")


def test_the_frame_has_the_drawn_and_the_logged_values(tmp_path):
    search(tmp_path, draws=(0, 1), envs=[0])
    for path in tmp_path.glob("*/results.jsonl"):
        path.write_text(path.read_text().replace('"step"', '"penalty": 2.5, "step"'))
    frame = load_results(tmp_path)
    assert frame["hparam_lr"].unique().tolist() == [0.001, random.Random("1 0").random()]
    assert set(frame["logged_penalty"]) == {2.5}
    assert json.loads(json.dumps(frame.attrs)) == {"warnings": [], "names": ["ERM", "ERM"]}  # a row, and its family


CHANGES = [
    {"defaults": {"freeze_bn": True}},
    {"defaults": {"lr": 0.5}},
    {"typed": {"weight_decay": 0.1}},
    {"typed": {"backbone": "cnn"}},
    {"holdout_fraction": 0.1},
    {"steps": 150},
    {"checkpoint_freq": 50},
    {"forks_flag": 1},
    {"description": {"fast": True}},
    {"description": {"fast": True, "execution": FAST | {"uncorrected": ["data_path"]}}},
    {"description": {"execution": {"precision": "bf16"}}},
    {"description": {"execution": {"compile": True}}},
    {"description": {"fast": True, "execution": FAST | {"eval_samples": 9}}},
    {"description": {"execution": {"uncorrected": ["validation"]}}},
]


def messy_sweep(root, seed):
    """Some variants of a search, with runs lost, unfinished, damaged or copied."""
    generator = random.Random(seed)
    for index, change in enumerate([{}, *generator.sample(CHANGES, 3)]):
        trials = generator.sample(range(3), 2)
        search(root, trials, range(generator.randint(1, 3)), name=f"v{index}", seed=seed, **change)
    for folder in sorted(root.iterdir()):
        fate = generator.random()
        if fate < 0.05 and folder.name[-3] != "0":
            shutil.rmtree(folder)
        elif fate < 0.1 and folder.name[-3] != "0":
            (folder / "done").unlink()
        elif fate < 0.15 and folder.name[-3] != "0":
            (folder / "results.jsonl").write_text("{")
        elif fate < 0.2:
            shutil.copytree(folder, f"{folder}copy")


@pytest.mark.parametrize("seed", range(15))
def test_properties_of_messy_sweeps(dbsharp, tmp_path, seed):
    messy_sweep(tmp_path, seed)
    frame, folders = load_results(tmp_path), sorted(tmp_path.iterdir())
    named = {run for warning in frame.attrs["warnings"] for run in warning["runs"]}
    assert {str(folder) for folder in folders} <= {*frame["run"], *named}
    # What a run did is the same for all runs of its row.
    recorded = frame.query("hparams_seed == 0")["run"].str.extract(r"ERM(v\d)")[0].groupby(frame["algorithm"])
    assert recorded.nunique().max() == 1 and frame["algorithm"].nunique() == 4
    assert frame.groupby("algorithm")[["hparam_freeze_bn", "hparam_weight_decay", "fast"]].nunique().max().max() == 1

    before = cells(dbsharp, tmp_path)
    random.Random(seed).shuffle(folders)
    for index, folder in enumerate(folders):
        folder.rename(tmp_path / f"{index:03}")
    assert list(cells(dbsharp, tmp_path).items()) == list(before.items())


@pytest.mark.parametrize("seed", range(3))
def test_a_clean_sweep_has_no_warning_and_domainbeds_numbers(checkout, host, dbsharp, tmp_path, monkeypatch, seed):
    for algorithm in ("IRM", "ERM"):
        search(tmp_path, range(3), range(3), algorithm=algorithm, seed=seed)
    printed = dbsharp("collect_results", "--input_dir", tmp_path, "--strict")
    ours = (tmp_path / "results.txt").read_text()
    with monkeypatch.context() as patch:
        patch.setattr("sys.argv", ["", "--input_dir", str(tmp_path)])
        patch.setattr("sys.stdout", io.StringIO())
        exec((checkout.root / "domainbed/scripts/collect_results.py").read_text(), {"__name__": "__main__"})
    theirs = (tmp_path / "results.txt").read_text()
    assert ours == theirs and not printed.err and "Warning" not in printed.out
    table = csv.DictReader(io.StringIO(dbsharp("collect_results", "--input_dir", tmp_path, "--format", "csv").out))
    for row in (row for row in table if row["metric"] == "accuracy" and row["selection"] in ("iid", "oracle")):
        assert f"{100 * float(row['mean']):.1f} +/- {100 * float(row['stderr']):.1f}" in theirs and not row["warnings"]
