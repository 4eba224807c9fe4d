"""Progress on a terminal and in a log, and --log with the real libraries."""

import io
import re
import sys

import pytest
from support import DEBUG, SMALL_MLP, TINY, assert_same_run, described, rows

from domainbed_sharp.scripts.main import run

QUICK = ["--bounds", "binomial"]
LINE = r"step (\d+)/\d+, loss [\d.]+, source accuracy [\d.]+, \d+:\d\d left"


@pytest.fixture(params=["native", "script"])
def flags(request):
    if request.param == "native":
        return [*TINY, *QUICK, "--steps", 3, "--checkpoint_freq", 2]
    request.getfixturevalue("few_workers")
    return [*DEBUG, *SMALL_MLP, *QUICK]


def test_a_log_gets_plain_lines(flags, dbsharp, tmp_path):
    printed = dbsharp("train", *flags, "--output_dir", tmp_path).err
    assert re.findall(LINE, printed) == ["1", "3"] and "\r" not in printed
    assert described(tmp_path)["progress"]["done"] == 3


def test_a_terminal_gets_a_bar(flags, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert run(["train", *map(str, flags), "--output_dir", str(tmp_path)]) == 0
    assert re.search(rf"\r100%\|.*\| {LINE}", sys.stderr.getvalue())
    assert "%|" not in (tmp_path / "err.txt").read_text()


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_tensorboard_gets_records_sharpness_and_bounds(flags, dbsharp, tmp_path):
    dbsharp("train", *flags, "--log", "tensorboard", "--output_dir", tmp_path)
    logged = scalars(tmp_path)
    assert logged["loss"] == pytest.approx({row["step"]: row["loss"] for row in rows(tmp_path / "results.jsonl")})
    kappa = {r["step"]: r["kappa"] for r in rows(tmp_path / "sharpness.jsonl") if (r["env"], r["split"]) == (1, "in")}
    assert logged["measures_kappa/env1_in"] == pytest.approx(kappa) and 2 in logged["bounds/binomial_env0"]


def test_wandb_offline_continues_one_run_and_disturbs_nothing(dbsharp, stopped, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = [*TINY, *QUICK, "--log", "wandb", "tensorboard", "--output_dir", tmp_path / "run"]
    try:
        stopped(*flags, steps=7)
        dbsharp("train", *flags)
    finally:
        wandb.teardown()
    dbsharp("train", *TINY, *QUICK, "--output_dir", tmp_path / "plain")
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    logs = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{described(tmp_path / 'run')['tracker_id']}.wandb"}
    assert all(b"measures_relative_flatness/env1_in" in log.read_bytes() for log in logs)
    assert list(scalars(tmp_path / "run")["loss"]) == [0, 5, 10, 11]


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_refused_before_training(dbsharp, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    sweep = ["sweep", "launch", "--engine", "standalone", "--skip_confirmation"]
    for command in (["train", *TINY], sweep):
        assert f"pip install {name}" in dbsharp(*command, "--log", name, "--output_dir", tmp_path / "a", status=2).err
    assert not (tmp_path / "a").exists()
