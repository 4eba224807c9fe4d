"""One RotatedMNIST run of the paper's MLP in plain DomainBed, with the hook, and with the hook and --fast.

    python benchmarks/train_cost.py DATA_DIR [plain hook fast]

Times are CPU seconds of the whole process tree. The floor is the run's matrix multiplications alone, on one
thread. The runs take torch's default threads, unless OMP_NUM_THREADS is set.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from domainbed_sharp.engines.domainbed.checkout import find_checkout

STEPS, CHECKPOINTS, EXAMPLES, BATCH = 5001, 51, 70_000, 5 * 64
WIDTHS = [(784, 256), (256, 256), (256, 256), (256, 10)]

# DomainBed alone, with the MLP in place of its CNN.
PLAIN = """
import runpy, sys
sys.modules["outdated"] = None
from torch import nn
from domainbed import networks
def mlp(shape, hparams):
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)
    )
    network.n_outputs = 256
    return network
networks.Featurizer = mlp
runpy.run_module("domainbed.scripts.train", run_name="__main__")
"""
# Also times the hook from within, which a noisy machine disturbs less than a difference of two runs.
OURS = """
import sys, time
from domainbed_sharp.hook.hook import Hook
from domainbed_sharp.measures.head import HeadTap
from domainbed_sharp.measures.readout import Readout
from domainbed_sharp.scripts.main import run
spent = [0.0]
def timed(function, sign=1):
    def call(*args):
        began = time.process_time()
        result = function(*args)
        spent[0] += sign * (time.process_time() - began)
        return result
    return call
for owner, name in ((Hook, "checkpoint"), (Hook, "finish"), (Readout, "add"), (Readout, "close")):
    setattr(owner, name, timed(getattr(owner, name)))
tap = timed(HeadTap.__call__)
HeadTap.__call__ = lambda self, predict: tap(self, timed(predict, -1))
assert run(["train", *sys.argv[1:]]) == 0
print(f"inside the hook: {spent[0]:.1f} s")
"""
COMMANDS = {"plain": [PLAIN], "hook": [OURS], "fast": [OURS, "--fast"]}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def floor():
    def seconds(rows, inner, columns):
        a, b = torch.rand(rows, inner), torch.rand(inner, columns)
        began = time.process_time()
        for _ in range(200):
            a @ b
        return (time.process_time() - began) / 200

    torch.set_num_threads(1)
    forward = sum(seconds(BATCH, m, n) for m, n in WIDTHS)
    backward = sum(seconds(n, BATCH, m) for m, n in WIDTHS) + sum(seconds(BATCH, n, m) for m, n in WIDTHS[1:])
    return STEPS * (forward + backward) + CHECKPOINTS * EXAMPLES / BATCH * forward


data_dir, *modes = sys.argv[1:]
totals, records = {"floor": floor()}, {}
print(f"floor {totals['floor']:6.1f} CPU s", flush=True)
for mode in modes or COMMANDS:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--data_dir", os.path.abspath(data_dir), "--output_dir", folder, "--hparams", '{"backbone": "mlp"}']
        before, began = cpu_seconds(), time.monotonic()
        done = subprocess.run(
            [sys.executable, "-B", "-c", *COMMANDS[mode], *flags],
            cwd=find_checkout().root,
            capture_output=True,
            text=True,
            check=True,
        )
        totals[mode] = cpu_seconds() - before
        lines = Path(folder, "results.jsonl").read_text().splitlines()
    records[mode] = [[value for key, value in json.loads(line).items() if key.endswith("_acc")] for line in lines]
    inside = done.stdout.splitlines()[-1] if mode != "plain" else ""
    print(
        f"{mode:5} {totals[mode]:6.1f} CPU s, {time.monotonic() - began:5.0f} s wall, "
        f"{totals[mode] / totals['floor']:.2f} times the floor, target accuracy {records[mode][-1][0]:.4f}  {inside}",
        flush=True,
    )
if {"plain", "hook"} <= set(totals):
    print(f"The hook adds {totals['hook'] / totals['plain'] - 1:+.1%}.")
    print(f"Same accuracies at every checkpoint: {records['hook'] == records['plain']}.")
if {"plain", "fast"} <= set(totals):
    print(f"--fast is {totals['plain'] / totals['fast']:.2f} times as fast as plain DomainBed.")
