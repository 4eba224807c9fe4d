"""Write a sweep as one CSV, with a row for each run that holds out one environment.

python analysis/export_runs.py SWEEP PACS.csv

Accuracies, measures and bounds are those of the last step. RULE_accuracy and RULE_regret stand in the row of the run
that the rule chooses, among the draws of hyper-parameters that every algorithm has.
"""

import sys

from domainbed_sharp import load_results
from domainbed_sharp.hook.bound_rows import BOUNDS
from domainbed_sharp.results.selection import RULES, select

RUN = ["dataset", "algorithm", "test_env", "test_env_name", "trial_seed", "hparams_seed", "step"]
ACCURACIES = ["accuracy", "target_out_accuracy", "val_accuracy"]
MEASURES = ["relative_flatness", "kappa", "loss", "entropy", "margin", "top_class_share", "reason"]

sweep, output = sys.argv[1:]
frame = load_results(sweep)
runs = frame.query("last and n_test_envs == 1").set_index("run")
runs = runs.reindex(columns=[*RUN, *ACCURACIES, *MEASURES, *BOUNDS])

shared = frame[frame["hparams_seed"] <= frame.groupby("algorithm")["hparams_seed"].max().min()]
for rule in RULES:
    runs = runs.join(select(shared, rule).set_index("run")[["accuracy", "regret"]].add_prefix(f"{rule}_"))

order = runs.assign(rank=runs.groupby("algorithm", sort=False).ngroup())
order = order.sort_values(["rank", "test_env", "trial_seed", "hparams_seed"]).index
runs.loc[order].to_csv(output, index=False, float_format="%.8g")
