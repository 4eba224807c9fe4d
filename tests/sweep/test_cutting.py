"""--keep, against the same sweep without it."""

import os
import signal
import subprocess

import pytest
from support import assert_same_run, cells, described, forked, rows, wait_until, warned, words

from domainbed_sharp import load_results
from domainbed_sharp.scripts.main import run

SPEC = """
engine = "standalone"
algorithms = ["SWAD"]
test_envs = [0]
n_trials = 1
n_hparams = 4
steps = 41
checkpoint_freq = 5
hook = { bounds = ["binomial"] }
hparams = { backbone = "mlp", batch_size = 8, schedule = "cosine" }
slurm = { cpus = 1, minutes = 20, runs_per_task = 4 }
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    (root / "spec.toml").write_text(SPEC)
    assert run(list(map(str, launch(root / "out", root / "out")))) == 0
    return root / "out"


def launch(whole, out, *flags):
    return ["sweep", "launch", "--spec", whole.parent / "spec.toml", "--output_dir", out, "--skip_confirmation", *flags]


def runs_in(out):
    return [file.parent for file in out.glob("*/run.json")]


def best(whole, keep, step=10):
    """From the records alone."""

    def score(folder):
        (row,) = (row for row in rows(folder / "results.jsonl") if row["step"] == step)
        return sum(row[f"env{env}_out_acc"] for env in range(1, 6)), row["args"]["hparams_seed"]

    return {folder.name for folder in sorted(runs_in(whole), key=score)[-keep:]}


def assert_kept(out, whole, keep):
    kept = best(whole, keep)
    assert {done.parent.name for done in out.glob("*/done")} == kept
    for name in kept:
        assert_same_run(out / name, whole / name)
    others = [folder for folder in runs_in(out) if folder.name not in kept]
    assert [described(folder)["cut"] for folder in others] == [{"step": 10, "keep": keep}] * (4 - keep)
    assert all(rows(folder / "results.jsonl")[-1]["step"] == 10 for folder in others)


def test_the_best_draws_go_on_as_if_nothing_were_cut(whole, dbsharp, tmp_path):
    dbsharp(*launch(whole, out := tmp_path / "out", "--keep", 1))
    assert_kept(out, whole, 1)
    assert "3 cut" in dbsharp("sweep", "status", "--output_dir", out).out
    assert not warned(out).keys() - warned(whole).keys()
    frame = load_results(out)
    assert frame["run"].nunique() == 4 and frame["last"].sum() == 1
    chosen = frame.loc[frame["val_accuracy"].idxmax()]
    assert float(cells(dbsharp, out)["iid", "RotatedMNIST5k", "SWAD", "0", "accuracy"]["mean"]) == chosen["accuracy"]
    for command in (["collect_results"], ["collect_results", "--latex"], ["table"]):
        assert "was cut" in words(dbsharp(*command, "--input_dir", out).out)
    assert "selected by their validation score" in words(dbsharp("correlate", "--input_dir", out).out)

    assert "training" not in dbsharp(*launch(whole, out, "--keep", 1)).err
    dbsharp(*launch(whole, out, "--keep", 2))
    assert_kept(out, whole, 2)
    dbsharp(*launch(whole, out))
    assert_kept(out, whole, 4)
    assert "was cut" not in words(dbsharp("table", "--input_dir", out).out)


@pytest.mark.whole
@pytest.mark.parametrize("moment", ["results.jsonl", "state.pt", "done"])
def test_a_kill_changes_nothing(whole, dbsharp, tmp_path, moment):
    launcher = forked(launch(whole, tmp_path, "--keep", 2, "--jobs", 1))
    wait_until(
        lambda: len(list(tmp_path.glob(f"*/{moment}"))) >= {"results.jsonl": 2, "state.pt": 4, "done": 1}[moment]
    )
    launcher.suspend()
    for process in [*launcher.children(recursive=True), launcher]:
        process.send_signal(signal.SIGKILL)
    launcher.wait()
    dbsharp(*launch(whole, tmp_path, "--keep", 2))
    assert_kept(tmp_path, whole, 2)


@pytest.mark.skipif(not os.environ.get("DBSHARP_TEST_SLURM"), reason="needs the one-node Slurm of .ci/slurm")
@pytest.mark.whole
def test_slurm_keeps_the_same_runs(whole, dbsharp, tmp_path):
    words = launch(whole, tmp_path, "--keep", 2, "--command_launcher", "slurm")
    assert "Queued 6" in dbsharp(*words).err
    tasks = (tmp_path / ".dbsharp/sweep.json").read_text()
    assert "Queued" not in dbsharp(*words).err and (tmp_path / ".dbsharp/sweep.json").read_text() == tasks
    wait_until(lambda: not subprocess.run(["squeue", "--noheader"], capture_output=True).stdout, 400)
    assert_kept(tmp_path, whole, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep", 2, "--loop", "script"], "only the native loop can resume"),
        (["--keep", 2, "--fast", "--steps", 20], "would cut nothing"),
        (["--cut_at", 0.3], "Add --keep"),
        (["--keep", 2, "--fast", "--cut_at", 1.5], "cut_at must be"),
    ],
)
def test_what_cannot_be_cut_is_refused(host, dbsharp, tmp_path, flags, message):
    sweep = ["--datasets", "Debug28", "--algorithms", "ERM", "--output_dir", tmp_path]
    assert message in dbsharp("sweep", "launch", *sweep, *flags, status=2).err
