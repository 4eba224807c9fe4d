import io
import shlex
import shutil
from functools import partial
from os import getenv
from pathlib import Path

import pytest
from support import accuracies, python, rows

from domainbed_sharp import load_results
from domainbed_sharp.host.domainbed.host import import_host
from domainbed_sharp.sweep import planning, pool
from domainbed_sharp.sweep.spec import read_spec

SPEC = """
engine = "standalone"
datasets = ["RotatedMNIST5k"]
algorithms = ["ERM", "SAM"]
test_envs = [0]
n_trials = 1
steps = 3
[hook]
bounds = ["binomial"]
[grid]
sam_rho = [0.01, 0.1]
[algorithm.SAM.hparams]
lr = 0.01
"""
DEBUG = ["--datasets", "Debug28", "--n_hparams", 1, "--n_trials", 1, "--steps", 2, "--bounds", "binomial"]
DEBUG += ["--single_test_envs", "--hparams", '{"batch_size": 4, "backbone": "mlp"}', "--skip_confirmation"]


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "spec.toml").write_text(SPEC)
    return ["--spec", tmp_path / "spec.toml", "--output_dir", tmp_path / 'it\'s a "sweep" $HOME', "--skip_confirmation"]


def test_a_spec_runs_once_and_its_grid_points_stay_apart(spec, dbsharp, tmp_path):
    listed = dbsharp("sweep", "launch", *spec, "--command_launcher", "dummy").out.splitlines()
    assert len(listed) == 3 and not spec[3].exists()
    assert "3 done" in dbsharp("sweep", "launch", *spec).err
    frame = load_results(spec[3])
    assert list(frame["algorithm"].unique()) == ["ERM", "SAM [sam_rho=0.01]", "SAM [sam_rho=0.1]"]
    assert len({rows(Path(run, "results.jsonl"))[0]["args"]["seed"] for run in frame["run"]}) == 1
    times = {path: path.stat().st_mtime_ns for path in spec[3].glob("*/*") if ".dbsharp" not in path.parts}
    assert "training" not in dbsharp("sweep", "launch", *spec).err
    assert {path: path.stat().st_mtime_ns for path in times} == times
    assert "without --fast" in dbsharp("sweep", "launch", *spec, "--fast", status=2).err

    words = shlex.split(listed[0])
    folder = Path(next(word for word in words if word.startswith("--output_dir=")).split("=", 1)[1])
    expected = accuracies(folder)
    shutil.rmtree(folder)
    assert "1 waiting" in dbsharp("sweep", "status", "--output_dir", spec[3]).out
    dbsharp("train", *words[3:])
    assert accuracies(folder) == expected


def test_a_flag_chooses_part_of_a_spec(spec, dbsharp):
    launch = partial(dbsharp, "sweep", "launch", *spec, "--command_launcher", "dummy")
    assert launch("--algorithms", "ERM").out.splitlines() == launch().out.splitlines()[:1]
    spec[1].write_text(SPEC.replace("algorithm.SAM", "algorithm.SMA"))
    assert "'SMA'" in launch("--algorithms", "ERM", status=2).err


def test_a_failure_is_shown_and_only_it_is_run_again(spec, dbsharp, in_workers):
    in_workers["domainbed_sharp.algorithms.sam.SAM.perturbation"] = lambda *args: 1 / 0
    assert "ZeroDivisionError" in dbsharp("sweep", "launch", *spec, status=1).err
    in_workers.clear()
    status = dbsharp("sweep", "status", "--output_dir", spec[3], status=1).out
    assert "1 done, 2 failed" in status and status.count("division by zero") == 2
    (spec[3] / "figures").mkdir()
    assert "Deleted 2" in dbsharp("sweep", "delete_incomplete", *spec[2:]).out
    assert "2/2" in dbsharp("sweep", "launch", *spec).err and (spec[3] / "figures").exists()


def test_nothing_starts_without_confirmation(spec, dbsharp, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    dbsharp("sweep", "launch", *spec[:-1])
    assert "--skip_confirmation" in dbsharp("sweep", "launch", *spec[:-1], status=2).err
    assert not spec[3].exists()


def test_every_mistake_is_reported_at_once(spec, dbsharp):
    wrong = (
        SPEC.replace("steps", "stpes").replace('"ERM"', '"EMR"').replace("[0]", "[9]").replace("binomial", "binomal")
    )
    spec[1].write_text(wrong.replace("lr =", "lrr =").replace("0.1]", "-1]") + '[slurm]\ncpus = "2"\n[dataset.PACS]\n')
    message = dbsharp("sweep", "launch", *spec, status=2).err
    for text in ("stpes", "EMR", "environment 9", "binomal", "lrr", "sam_rho must", "slurm.cpus", "'PACS'"):
        assert text in message
    assert not spec[3].exists()


@pytest.mark.parametrize("size", ["n_trials = 100000", "n_trials = 2000000000\nn_hparams = 2000000000"])
def test_a_huge_spec_is_refused(spec, dbsharp, size):
    spec[1].write_text(SPEC.replace("n_trials = 1", size))
    assert "200,000" in dbsharp("sweep", "launch", *spec, status=2).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_reads_the_same_from_windows(spec, tmp_path, encoding):
    (tmp_path / "other.toml").write_bytes(SPEC.replace("\n", "\r\n").encode(encoding))
    assert read_spec(tmp_path / "other.toml") == read_spec(spec[1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "is empty"),
        (SPEC.replace("steps = ", "steps =\u00a0"), "non-breaking"),
        (f"```toml{SPEC}```", "Remove the ```"),
        (SPEC.replace('"ERM"', "“ERM”"), "straight quotes"),
        (f"delta = 0.1\n{SPEC}", "Put `delta` under [hook]"),
    ],
)
def test_a_badly_saved_spec_is_refused_with_its_cause(spec, dbsharp, text, cause):
    spec[1].write_text(text, encoding="utf-8")
    assert cause in dbsharp("sweep", "launch", *spec, status=2).err


@pytest.mark.parametrize(
    ("fields", "cause"),
    [('"format": 4', "Upgrade"), ('"format": "1"', "valid `format`"), ('"format": 1, "runs": 3', "valid `runs`")],
)
def test_a_damaged_list_of_jobs_is_named(dbsharp, tmp_path, fields, cause):
    (tmp_path / ".dbsharp").mkdir()
    (tmp_path / ".dbsharp/sweep.json").write_text(f"{{{fields}}}")
    assert cause in dbsharp("sweep", "status", "--output_dir", tmp_path, status=2).err


def test_multi_gpu_needs_a_gpu_and_gives_each_slot_its_own(spec, dbsharp, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert "no GPU" in dbsharp("sweep", "launch", *spec, "--command_launcher", "multi_gpu", status=2).err
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,")
    assert [slot.gpus for slot in pool.slots(2, pool.visible_gpus())] == ["3", "5", "3", "5"]
    tasks = [partial(getenv, "CUDA_VISIBLE_DEVICES")] * 2
    assert sorted(pool.run_all(tasks, pool.slots(1, pool.visible_gpus()), "test")) == [(0, "3", None), (1, "5", None)]


def test_threads_are_shared_out(monkeypatch):
    monkeypatch.setattr(pool, "n_cores", lambda: 16)
    monkeypatch.setattr("torch.get_num_threads", lambda: 16)
    assert [pool.slots(n)[0].threads for n in (1, 3, 40)] == [16, 5, 1]


def test_jobs_are_domainbeds_own(checkout, host, tmp_path):
    theirs = import_host(checkout, "scripts.sweep")
    arguments = {
        "n_trials": 2,
        "n_hparams": 2,
        "steps": 7,
        "data_dir": "d",
        "holdout_fraction": 0.2,
        "hparams": '{"lr":1}',
    }
    arguments |= {
        "dataset_names": ["PACS"],
        "algorithms": ["ERM", "IRM"],
        "n_hparams_from": 0,
        "single_test_envs": False,
    }
    expected = [
        theirs.Job(args, "out").train_args for args in theirs.make_args_list(task="domain_generalization", **arguments)
    ]
    flags = {"datasets": ["PACS"], "algorithms": ["ERM", "IRM"], "n_trials": 2, "n_hparams": 2, "steps": 7}
    flags |= {"data_dir": "d", "output_dir": "out", "test_envs": "pairs", "hparams_text": '{"lr":1}'}
    _, jobs, _ = planning.plan({}, flags, need_data=False)
    assert [job.given_args for job in jobs] == expected


def test_a_plain_sweep_is_continued_and_domainbed_reads_ours(checkout, host, in_workers, dbsharp, tmp_path):
    in_workers["domainbed.datasets.Debug28.N_WORKERS"] = 0
    out = tmp_path / "out"
    launch = ["sweep", "launch", *DEBUG, "--output_dir", out]
    dbsharp(*launch, "--algorithms", "ERM", "--data_dir", "data")
    shutil.rmtree(out / ".dbsharp")
    done, crashed, queued = sorted(out.iterdir())
    for path in [*out.glob("*/run.json"), crashed / "done", *queued.iterdir()]:
        path.unlink(missing_ok=True)
    records = (done / "results.jsonl").read_bytes()
    assert "1 done, 0 failed, 2 unknown" in dbsharp("sweep", "status", "--output_dir", out).out
    assert "without --fast" in dbsharp(*launch, "--algorithms", "ERM", "--fast", status=2).err

    assert "5/5" in dbsharp(*launch, "--algorithms", "ERM", "SWAD", "--data_dir", "./data/").err
    assert len(list(out.glob("*/done"))) == 6 == len(list(out.glob("[!.]*")))
    assert (done / "results.jsonl").read_bytes() == records
    assert (out / ".dbsharp/aside" / f"{crashed.name}.0/results.jsonl").exists()
    records = import_host(checkout, "lib.reporting").load_records(str(out))
    assert len(records) == 12 and {record["args"]["algorithm"] for record in records} == {"ERM", "SWAD"}


@pytest.mark.whole
def test_a_forks_launcher_gets_commands_that_run(checkout, host, dbsharp, tmp_path, monkeypatch):
    received = []
    monkeypatch.setitem(host.launchers(), "mine", received.extend)
    flags = ["--algorithms", "ERM", "--fast", "--output_dir", tmp_path / "a b", "--command_launcher", "mine"]
    dbsharp("sweep", "launch", *DEBUG, *flags)
    assert len(received) == 3
    python("-c", "import os, sys; sys.exit(os.system(sys.argv[1]) != 0)", received[0])
    assert "2 waiting, 0 running, 1 done" in dbsharp("sweep", "status", "--output_dir", tmp_path / "a b").out
