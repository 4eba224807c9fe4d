"""Runs an hour in a RotatedMNIST sweep of the paper's MLP: DomainBed's one process for each run, and our workers.

    python benchmarks/sweep_cost.py DATA_DIR

It uses the GPU if there is one. Plain DomainBed runs one job at a time on a GPU, so two of its runs give its rate.
"""

import argparse
import os
import tempfile

from plain import plain_train, wall_seconds

parser = argparse.ArgumentParser()
parser.add_argument("data_dir", type=os.path.abspath)
parser.add_argument("--steps", type=int, default=5001)
parser.add_argument("--trials", type=int, default=8, help="of six runs each")
args = parser.parse_args()

flags = ["--data_dir", args.data_dir, "--steps", args.steps, "--skip_model_save", "--output_dir"]
sweep = ["sweep", "launch", "--datasets", "RotatedMNIST", "--algorithms", "ERM", "--single_test_envs", "--n_hparams", 1]
sweep += ["--n_trials", args.trials, "--hparams", '{"backbone": "mlp"}', "--fast", "--skip_confirmation"]
with tempfile.TemporaryDirectory() as scratch:
    plain = 2 * 3600 / sum(wall_seconds(*plain_train("mlp"), *flags, f"{scratch}/{run}") for run in range(2))
    ours = 6 * args.trials * 3600 / wall_seconds("-m", "domainbed_sharp", *sweep, *flags, f"{scratch}/sweep")
print(f"plain DomainBed {plain:.0f} runs an hour, ours {ours:.0f}: {ours / plain:.1f} times as many")
