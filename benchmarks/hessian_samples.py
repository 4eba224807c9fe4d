"""How much `hessian_trace` depends on which examples it is taken on.

    python benchmarks/hessian_samples.py

The model is ERM's MLP on RotatedMNIST5k. Each figure is over 30 samples of its five sources, drawn with replacement.
"""

import statistics
import tempfile

import torch

from domainbed_sharp import measure, open_run
from domainbed_sharp.scripts.main import run

with tempfile.TemporaryDirectory() as folder:
    run(["train", "--engine=standalone", "--dataset=RotatedMNIST5k", "--bounds", f"--output_dir={folder}"])
    trained = open_run(folder)
    sources = [next(iter(torch.utils.data.DataLoader(trained.splits[env, "in"], 10_000))) for env in range(1, 6)]

generator = torch.Generator().manual_seed(0)
for size in (32, 128, 512):
    values = []
    for _ in range(30):
        chosen = [torch.randint(len(y), (size,), generator=generator) for _, y in sources]
        batches = [(x[rows], y[rows]) for (x, y), rows in zip(sources, chosen, strict=True)]
        values.append(measure(trained.model, batches, ["hessian_trace"])["hessian_trace"])
    print(
        f"{size} of each source: its deviation is {statistics.stdev(values) / statistics.mean(values):.0%} of its mean"
    )
