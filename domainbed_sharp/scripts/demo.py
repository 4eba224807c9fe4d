"""Train ERM, SAM, FAM and SWAD on 5,000 rotated digits, then print the table and write the report.

Each of six rotations is held out in turn, in two trials. It needs no network and no DomainBed.

example:
  dbsharp demo --output_dir demo_output
"""

import argparse
from pathlib import Path

from domainbed_sharp.scripts.main import run

SWEEP = [
    *("--engine", "standalone", "--datasets", "RotatedMNIST5k", "--algorithms", "ERM", "SAM", "FAM", "SWAD"),
    *("--n_hparams", "1", "--n_trials", "2", "--single_test_envs", "--steps", "301", "--checkpoint_freq", "100"),
    *("--hparams", '{"batch_size": 16}', "--skip_model_save", "--skip_confirmation"),
]


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--output_dir", default="demo_output", help="default: demo_output")
    folder = parser.parse_args(argv).output_dir
    return (
        run(["sweep", "launch", f"--output_dir={folder}", *SWEEP])
        or run(["collect_results", f"--input_dir={folder}", "--selection", "iid"])
        or run(["report", f"--input_dir={folder}", f"--output={Path(folder, 'report.html')}"])
    )
