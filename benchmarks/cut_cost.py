"""What `--keep 4` saves of a search with 20 draws, and what it loses.

python benchmarks/cut_cost.py time OUT        # a cut sweep beside a whole one
python benchmarks/cut_cost.py replay SWEEP... # the records of whole sweeps, as if they had been cut
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from domainbed_sharp import load_results
from domainbed_sharp.bounds.concentration import clopper_pearson
from domainbed_sharp.results import select
from domainbed_sharp.results.analysis.statistics import t_interval

KEEP, SHARE = 4, 0.2
SWEEP = """
engine = "standalone"
algorithms = ["ERM"]
test_envs = [0]
n_trials = 1
n_hparams = 20
steps = 1001
checkpoint_freq = 100
jobs = 1
hparams = { backbone = "mlp", batch_size = 32 }
"""


def side_by_side(out):
    """A worker is no child of its launcher, so the CPU time of each whole tree is sampled."""
    out.mkdir(parents=True)
    (out / "spec.toml").write_text(SWEEP)
    command = [sys.executable, "-m", "domainbed_sharp", "sweep", "launch", "--skip_confirmation", "--spec", "spec.toml"]
    quiet = {"cwd": out, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "stderr": subprocess.DEVNULL}
    flags = {"whole": [], "cut": ["--keep", str(KEEP)]}
    launchers = {name: psutil.Popen([*command, "--output_dir", name, *more], **quiet) for name, more in flags.items()}
    seconds = {name: {} for name in launchers}
    while psutil.wait_procs(launchers.values(), timeout=0.2)[1]:
        for name, launcher in launchers.items():
            try:
                seconds[name] |= {each.pid: sum(each.cpu_times()[:2]) for each in [launcher, *launcher.children(True)]}
            except psutil.Error:
                continue
    whole, cut = (sum(each.values()) for each in seconds.values())
    print(f"The whole sweep takes {whole:.0f} CPU seconds, and the cut one {cut:.0f}, which is {cut / whole:.0%}.")
    kept = [path.relative_to(out / "cut") for path in out.glob("cut/*/model.pkl")]
    pairs = [[torch.load(out / name / path)["model_dict"] for name in flags] for path in kept]
    same = sum(all(torch.equal(ours[name], twin[name]) for name in ours) for ours, twin in pairs)
    print(f"{same} of the {len(kept)} kept runs have the weights of their twins.")


def replay(sweep):
    frame = load_results(sweep).query("n_test_envs == 1")
    cell = ["dataset", "algorithm", "test_env", "trial_seed"]
    past = frame[frame["step"] + 1 >= SHARE * (frame.groupby("run")["step"].transform("max") + 1)]
    at_cut = past.loc[past.groupby("run")["step"].idxmin()].sort_values(["val_accuracy", "hparams_seed"])
    kept = frame["run"].isin(at_cut.groupby(cell).tail(KEEP)["run"])
    left = frame[kept | (frame["step"] <= frame["run"].map(at_cut.set_index("run")["step"]))]
    whole, cut = (select(each).set_index(cell).sort_index() for each in (frame, left))
    for (dataset, algorithm), lost in (100 * (whole["accuracy"] - cut["accuracy"])).groupby(cell[:2]):
        mean, low, high, _ = t_interval(lost.groupby("trial_seed").mean().to_numpy())
        same = (whole["run"] == cut["run"]).loc[dataset, algorithm].sum()
        spread = f" [{low:+.2f}, {high:+.2f}]" if low < high else ""
        other = clopper_pearson(len(lost) - same, len(lost), 0.05)
        print(
            f"{dataset}, {algorithm}: {whole['accuracy'].loc[dataset, algorithm].mean():.1%} uncut. The cut loses "
            f"{mean:+.2f}{spread} points, and selects the same run in {same} of {len(lost)} cells. "
            f"The share of cells with another winner is at most {other:.0%}, with 95% confidence."
        )


for folder in map(Path, sys.argv[2:]):
    {"time": side_by_side, "replay": replay}[sys.argv[1]](folder)
