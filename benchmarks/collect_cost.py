"""The whole `collect_results` command: beside DomainBed's on a real sweep, and on large made-up sweeps.

    python benchmarks/collect_cost.py SWEEP

The large sweeps repeat the files of one real run of 51 checkpoints under other arguments and accuracies.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from domainbed_sharp.catalogues.domainbed.checkout import find_checkout

OURS = ["-m", "domainbed_sharp", "collect_results"]
THEIRS = [
    "-Bc",
    "import runpy, sys; sys.modules['outdated'] = None; "
    "runpy.run_module('domainbed.scripts.collect_results', run_name='__main__')",
]


def measure(words, folder):
    began = time.monotonic()
    command = [sys.executable, *words, "--input_dir", folder]
    process = subprocess.Popen(command, cwd=find_checkout().root, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return time.monotonic() - began, usage.ru_maxrss / 2**20


def repeat(model, root, count):
    records = [json.loads(line) for line in (model / "results.jsonl").read_text().splitlines()]
    for index in range(count):
        folder = root / str(index)
        folder.mkdir(parents=True)
        for name in ("run.json", "sharpness.jsonl", "bounds.jsonl", "done"):
            os.link(model / name, folder / name)
        args = records[0]["args"] | {"algorithm": f"A{index // 100}", "trial_seed": index % 5}
        args["hparams_seed"] = index // 5 % 20
        lines = (json.dumps(r | {"args": args, "env0_in_acc": random.random()}) + "\n" for r in records)
        (folder / "results.jsonl").write_text("".join(lines))


random.seed(0)
with tempfile.TemporaryDirectory() as scratch:
    copy = shutil.copytree(sys.argv[1], Path(scratch, "real"))
    copy.chmod(0o700)
    ours, theirs = (statistics.median(measure(words, copy)[0] for _ in range(3)) for words in (OURS, THEIRS))
    print(f"ours {ours:.2f} s, DomainBed's {theirs:.2f} s: {theirs / ours:.1f} times as fast", flush=True)

    model = Path(scratch, "model")
    train = ["train", "--engine=standalone", "--dataset=RotatedMNIST5k", "--steps=51", "--checkpoint_freq=1"]
    subprocess.run([sys.executable, *OURS[:2], *train, f"--output_dir={model}"], check=True, capture_output=True)
    for count in (500, 5000):
        repeat(model, Path(scratch, str(count)), count)
        seconds, memory = measure(OURS, Path(scratch, str(count)))
        print(f"{count:5} runs of 51 checkpoints: {seconds:5.1f} s, {memory:.2f} GB", flush=True)
