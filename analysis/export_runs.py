"""Write a sweep as one CSV, with a row for each run that holds out one environment.

python analysis/export_runs.py SWEEP PACS.csv

Accuracies, measures and bounds are those of the last step. iid_accuracy and RULE_regret stand in the row of the run
that the rule chooses, among the draws of hyper-parameters that every algorithm has. Empty columns are left out.
"""

import sys

from domainbed_sharp import load_results
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.results import select

RUN = ["dataset", "algorithm", "test_env", "test_env_name", "trial_seed", "hparams_seed", "step"]
ACCURACIES = ["accuracy", "target_out_accuracy", "val_accuracy"]
MEASURES = ["relative_flatness", "calibrated_flatness", "loss", "entropy"]
RULES = ["iid", "loo", "oracle", "last", "flat"]

sweep, output = sys.argv[1:]
frame = load_results(sweep)
runs = frame.query("last and n_test_envs == 1").set_index("run")
runs = runs.reindex(columns=[*RUN, *ACCURACIES, *MEASURES, *BOUNDS])

shared = frame[frame["hparams_seed"] <= frame.groupby("algorithm")["hparams_seed"].max().min()]
runs = runs.join(select(shared).set_index("run")["accuracy"].rename("iid_accuracy"))
for rule in RULES:
    runs = runs.join(select(shared, rule).set_index("run")["regret"].rename(f"{rule}_regret"))

order = runs.assign(rank=runs.groupby("algorithm", sort=False).ngroup())
order = order.sort_values(["rank", "test_env", "trial_seed", "hparams_seed"]).index
runs.loc[order].dropna(axis=1, how="all").to_csv(output, index=False, float_format="%.8g")
