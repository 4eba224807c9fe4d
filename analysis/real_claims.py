"""Print the real-data figures of reproduction.md and bounds.md in docs/evidence, and draw their picture.

python analysis/real_claims.py docs/evidence/sharpness.png

It reads the CSVs beside it, which export_runs.py writes.
"""

import sys

from claims import MEASURE, against_iid, algorithms, coverage, read, table, tau

from domainbed_sharp.results.figures import plotting

RULES = ["iid", "loo", "oracle", "last", "flat"]
LABEL_FREE = ["worst_source", "pac_bayes", "zhao", "rsc", "robust_sharpness"]


def claims(digits, erm_digits, erm_pacs):
    middle = digits[digits["test_env"].between(1, 4)]
    figure3 = middle[middle["algorithm"].isin(["ERM", "SWAD", "Mixup", "GroupDRO"])]
    figure8 = digits[digits["algorithm"].isin(["ERM", "SWA", "GroupDRO", "CORAL"])]
    print("Figure 3, pooled:", tau(figure3, "pooled"))
    print("Figure 3, pooled, all algorithms and rotations:", tau(digits, "pooled"))
    print("Figure 8, within:", tau(figure8))
    for name, runs in (("Figure 8, ERM", erm_digits), ("Figure 6, ERM", erm_pacs)):
        print(f"{name}:", tau(runs))
        print(f"{name}, given validation:", tau(runs, prefix="partial_"))
    print(f"Median training loss of ERM on PACS: {erm_pacs['loss'].median():.2f}")


def regret(runs):
    for name, own in (("ERM", runs[runs["algorithm"] == "ERM"]), ("All", runs)):
        regrets = [own[f"{rule}_regret"].dropna() for rule in RULES]
        cells = [f"{100 * each.mean():.2f}" if len(each) == len(regrets[0]) else "not run" for each in regrets]
        yield [own["dataset"].iloc[0], name, *cells]


def scatter(ax, runs, by, title):
    # Environments differ in difficulty, so accuracy is taken relative to each one's mean.
    centred = 100 * (runs["accuracy"] - runs.groupby("test_env")["accuracy"].transform("mean"))
    looks = plotting.looks(runs[by])
    for name, own in runs.groupby(by, sort=False):
        ax.plot(own[MEASURE], centred[own.index], label=name, **looks[name] | {"linestyle": "", "markeredgewidth": 0.5})
    ax.set(xlabel="relative flatness (lower is flatter)", title=title)
    plotting.log_axis(ax.xaxis, runs[MEASURE])
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, handletextpad=0, columnspacing=1)


all_digits, pacs = read("RotatedMNIST"), read("PACS")
digits = all_digits.query("trial_seed < 3")
erm_pacs = pacs.query("algorithm == 'ERM'")

claims(digits, all_digits.query("algorithm == 'ERM' and 1 <= test_env <= 4"), erm_pacs)
print("Figure 6, within all algorithms:", tau(pacs))
for runs in (all_digits, pacs):
    print(f"Least `robust` on {runs['dataset'].iloc[0]}: {runs['robust'].min():.2f}")
for runs in (digits, pacs):
    print(f"Regret of `flat` over `iid` on {runs['dataset'].iloc[0]}:", against_iid(runs, "flat"))
    print("And of `loo`, for ERM:", against_iid(runs.query("algorithm == 'ERM'"), "loo"))
table(
    ["Dataset", "Algorithm", "Accuracy", "Gain over ERM", "Holm's p", f"`{MEASURE}`"],
    [*algorithms(digits), *algorithms(pacs)],
)
table(["Dataset", "Algorithms", *(f"`{rule}`" for rule in RULES)], [*regret(digits), *regret(pacs)])
table(
    ["Bound", "Covers on RotatedMNIST", "Mean slack", "Covers on PACS", "Mean slack"],
    [[f"`{bound}`", *coverage(all_digits, bound), *coverage(pacs, bound)] for bound in LABEL_FREE],
)

with plotting.styled():
    figure, (left, right) = plotting.panels(2, height=2.6, width=7)
    scatter(left, digits.query("1 <= test_env <= 4"), "algorithm", "RotatedMNIST, 15° to 60° held out")
    scatter(right, erm_pacs, "test_env_name", "PACS, ERM on frozen features")
    left.set(ylabel="target accuracy, centred (points)")
    figure.savefig(sys.argv[1], dpi=150)
