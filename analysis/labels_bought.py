"""Print what 50 and 75 labels buy, where `predict` was run on a folder of class/picture, whose labels are known.

python analysis/labels_bought.py OUT
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from domainbed_sharp.bounds.concentration import clopper_pearson, hypergeometric_limit

table = pd.read_csv(Path(sys.argv[1], "predictions.csv"), dtype=str)
size, wrong = len(table), int((table["path"].str.split("/").str[0] != table["class"]).sum())
print(f"The true error is {wrong / size:.1%}, on {size:,} pictures.")
for n in (50, 75):
    # Over every sample that could be drawn, so there is no simulation.
    chances = hypergeom.pmf(range(n + 1), size, wrong, n)
    domain = np.array([clopper_pearson(k, n, 0.05) for k in range(n + 1)])
    folder = np.array([hypergeometric_limit(k, n, size, 0.05) / size for k in range(n + 1)])
    covered = chances @ (folder >= wrong / size)
    print(f"| {n} | {chances @ domain:.1%} | {chances @ folder:.1%} | {covered:.1%} |")
