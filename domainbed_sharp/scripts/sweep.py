"""Launch a sweep, see how it stands, or delete its unfinished runs.

Takes the flags of DomainBed's sweep script, a TOML spec, or both: flags override the spec.
Launching again runs only what is missing or failed, and resumes what was saved.

example:
  dbsharp sweep launch --datasets RotatedMNIST --algorithms ERM SWAD --n_hparams 1 --n_trials 3 \\
      --single_test_envs --hparams '{"backbone": "mlp"}' --fast --data_dir DATA --output_dir OUT
  dbsharp sweep status --output_dir OUT
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from domainbed_sharp.scripts import flags
from domainbed_sharp.scripts.main import main

VALUED: dict[str, tuple[Any, str]] = {
    "spec": (Path, "a TOML file that describes the sweep; see docs/reference/sweeps.md"),
    "data_dir": (str, "the folder that holds the datasets"),
    "output_dir": (str, "the sweep's folder"),
    "command_launcher": (str, "local (default), dummy, multi_gpu, slurm, or one of your fork's"),
    "jobs": (flags.count, "runs at once: in all for local, on each GPU for multi_gpu"),
    "keep": (flags.count, "cut the search: only so many of each target's and trial's best draws go on"),
    "cut_at": (float, "the share of the steps after which --keep chooses (default: 0.2)"),
    "n_trials": (int, "repetitions of the whole search (default: 3)"),
    "n_hparams": (int, "hyper-parameter draws, the defaults first (default: 20)"),
    "n_hparams_from": (int, "the first draw (default: 0)"),
    "hparams": (str, "hyper-parameters to set, as a JSON object"),
    "steps": (int, "training steps (default: the dataset's)"),
    "checkpoint_freq": (int, "steps between evaluations (default: the dataset's)"),
    "task": (str, "domain_generalization (default) or domain_adaptation"),
    "holdout_fraction": (float, "share of each environment in its out-split (default: 0.2)"),
    "uda_holdout_fraction": (float, "share of a test environment given unlabelled (default: 0)"),
    "seed": (int, "accepted and unused, as in DomainBed"),
}


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("action", choices=["launch", "status", "delete_incomplete"])
    parser.add_argument("--datasets", nargs="+", help="default: all of the engine's")
    parser.add_argument("--algorithms", nargs="+", help="default: all of the engine's")
    parser.add_argument("--rerun", nargs="+", metavar="ALGORITHM", help="set its runs aside, and train them again")
    for name, (kind, text) in VALUED.items():
        parser.add_argument(f"--{name}", type=kind, help=text)
    flags.add_switch(parser, "single_test_envs", "hold out one environment at a time, and no pairs")
    flags.add_val_envs(parser)
    flags.add_switch(parser, "skip_confirmation", "answer yes")
    flags.add_switch(parser, "skip_model_save", "keep no weights")
    flags.add_strict(parser)
    flags.add_execution(parser)
    flags.add_hook(parser)
    values = flags.given(parser.parse_args(argv))

    from domainbed_sharp.sweep import commands, launching
    from domainbed_sharp.sweep.spec import read_spec

    action, confirmed, path = (
        values.pop("action"),
        values.pop("skip_confirmation", False),
        values.pop("spec", None),
    )
    spec = read_spec(path) if path else {}
    values.pop("seed", None)
    strict = values.pop("strict")
    values["hook"] = flags.take_hook(values)
    values["hparams_text"] = values.pop("hparams", None)
    if values.pop("single_test_envs", False):
        values["test_envs"] = "single"
    elif not path and "keep" not in values:
        values["test_envs"] = "pairs"
    if action == "status":
        return commands.status(spec, values, strict)
    if action == "launch":
        return launching.launch(spec, values, confirmed, strict)
    return commands.delete_incomplete(spec, values, confirmed)


if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
