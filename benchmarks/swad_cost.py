"""Where the `step_time` of SWAD goes on photographs: a ResNet-18 on PACS at 48 pixels, on one thread.

    python benchmarks/swad_cost.py DATA_DIR [flags of `dbsharp train`]

The run has 11 steps, so SWAD validates after all but the first.
"""

import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch

from domainbed_sharp.algorithms import batch_norm
from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.scripts.main import run

STEPS, WHOLE_RUN, PASSES = 11, 5001, 50
seconds = defaultdict(list)


def time_calls(owner, name):
    function = getattr(owner, name)

    def timed(*args, **kwargs):
        began = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[name].append(time.perf_counter() - began)
        return result

    setattr(owner, name, timed)


torch.set_num_threads(1)
time_calls(Composite, "update")
time_calls(Composite, "_validation_loss")
time_calls(batch_norm, "reestimate_on_sources")
hparams = json.dumps({"backbone": "timm:resnet18.a1_in1k", "image_size": 48})
with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
    flags = ["--dataset", "PACS", "--algorithm", "SWAD", "--steps", str(STEPS), "--hparams", hparams, "--bounds"]
    assert run(["train", *flags, "--output_dir", folder, "--data_dir", *sys.argv[1:]]) == 0
    logged = json.loads(Path(folder, "results.jsonl").read_text().splitlines()[-1])["step_time"]
passes = seconds["_validation_loss"]
update, validation = (sum(seconds["update"]) - sum(passes)) / STEPS, sum(passes) / len(passes)
print(f"step_time is {logged:.2f} s. An update takes {update:.2f} s, and a validation pass {validation:.2f} s.")
print(f"BatchNorm's statistics take {sum(seconds['reestimate_on_sources']):.1f} s in all.")
print(f"At these rates, {PASSES} passes add {PASSES * validation / (WHOLE_RUN * update):.0%} to {WHOLE_RUN:,} updates.")
