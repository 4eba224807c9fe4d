"""What 0.1.0 wrote still opens, repeats and continues, and programs that were written against it still run.

Everything in tests/released was written by commit 93be748, from within that folder. Never write it again.
"""

import json
import os
import shutil

import pytest
import torch
from support import ROOT, python, rows

from domainbed_sharp import load_results

RELEASED = ROOT / "tests/released"
same_seeds = pytest.mark.skipif(
    torch.randint(2**31, (), generator=torch.Generator().manual_seed(0)).item() != 398764591,
    reason="this torch draws other seeds for --fast than torch 2.14, which wrote the folder",
)


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return tmp_path / "released"


@pytest.fixture(params=["standalone", "domainbed"])
def name(request):
    if request.param == "domainbed":
        request.getfixturevalue("host")
    return request.param


def assert_repeats(new, old):
    """Up to the rounding of another processor, which Adam's first step amplifies. Other batches move both by more."""
    for file, key, share in (("results.jsonl", "loss", 1e-3), ("sharpness.jsonl", "kappa", 2e-2)):
        assert [row[key] for row in rows(new / file)] == pytest.approx([row[key] for row in rows(old / file)], share)


@pytest.mark.parametrize("folder", ["minimal", "standalone", "domainbed"])
def test_a_folder_opens_whole(folder):
    row = load_results(RELEASED / folder).to_dict("records")[-1]
    stored = rows(RELEASED / folder / "bounds.jsonl")
    bounds = {
        b["bound"]: b["value"] for b in stored if (b["env"], b["loss"], b["step"]) == (0, "zero_one", row["step"])
    }
    assert len(bounds) == 10 and bounds.items() < row.items()
    assert row["test_env_name"] == "0" and row["kappa"] > row["relative_flatness"] > 0


def test_a_program_prints_what_it_did(name):
    expected = json.loads((RELEASED / "program_output.json").read_text())[name]
    expected = {key: pytest.approx(value, 1e-4) if type(value) is float else value for key, value in expected.items()}
    assert json.loads(python("program.py", name, cwd=RELEASED).stdout)[name] == expected


def test_a_folder_is_measured_again(released, name, dbsharp):
    before = rows(released / name / "bounds.jsonl")
    dbsharp("measure", "--input_dir", name, "--measures", "adaptive_worst", "--measure_samples", 4)
    assert load_results(name)["adaptive_worst"].iloc[-1] > 0
    assert len(rows(released / name / "bounds.jsonl")) == len(before)


@pytest.mark.parametrize("folder", ["standalone", "domainbed", pytest.param("domainbed_fast", marks=same_seeds)])
def test_a_command_repeats_its_run(folder, request, dbsharp, tmp_path):
    description = json.loads((RELEASED / folder / "run.json").read_text())
    if description["engine"] == "domainbed":
        request.getfixturevalue("host")
    names = ("dataset", "algorithm", "steps", "checkpoint_freq", "hparams")
    flags = [f"--{name}={description['job'][name]}" for name in names] + ["--fast"] * description["fast"]
    dbsharp("train", "--engine", description["engine"], *flags, "--bounds", "binomial", "--output_dir", tmp_path)
    assert_repeats(tmp_path, RELEASED / folder)
    assert load_results([tmp_path, RELEASED / folder])["algorithm"].nunique() == 1


@same_seeds
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the sweep was trained on one core")
def test_a_sweep_on_photographs_continues_on_its_data_path(host, released):
    (old,) = (RELEASED / "photographs").glob("[!.]*")
    (released / "photographs" / old.name / "done").unlink()
    description = json.loads((old / "run.json").read_text()) | {"stage": "training"}
    (released / "photographs" / old.name / "run.json").write_text(json.dumps(description))
    launch = ["sweep", "launch", "--spec", "sweep.toml", "--data_dir", "pictures", "--skip_confirmation"]
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    python("-m", "domainbed_sharp", *launch, "--n_trials", 2, "--output_dir", "photographs", **one_core)
    assert_repeats(released / "photographs" / old.name, old)
    frame = load_results([RELEASED / "photographs", "photographs"])
    assert set(frame["algorithm"]) == {"SWA"} and set(frame["trial_seed"]) == {0, 1}


def test_every_row_keeps_its_keys_and_every_bound_its_terms(released, dbsharp):
    dbsharp("measure", "--input_dir", "standalone", "--overwrite")
    for file, naming in (("bounds.jsonl", ("env", "bound", "loss")), ("sharpness.jsonl", ("env", "split"))):
        new, old = (
            {
                tuple(row[key] for key in naming): {*row, *row.get("terms", ())}
                for row in rows(root / "standalone" / file)
            }
            for root in (released, RELEASED)
        )
        assert old and {name: keys - new[name] for name, keys in old.items() if keys - new[name]} == {}
