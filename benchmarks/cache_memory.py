"""The main memory that the pictures of PACS take when several runs use them at once. Linux only.

    python benchmarks/cache_memory.py DATA_DIR

A process's proportional set size counts each page divided by the number of processes that share it.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RUNS = 3

with tempfile.TemporaryDirectory() as scratch:
    flags = [
        "--dataset",
        "PACS",
        "--data_dir",
        sys.argv[1],
        "--fast",
        "--hparams",
        '{"backbone": "mlp", "mlp_width": 4, "batch_size": 2}',
    ]
    command = [sys.executable, "-m", "domainbed_sharp", "train", *flags, "--steps", "1000000"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    runs = [psutil.Popen([*command, f"--test_envs={i}", f"--output_dir={scratch}/{i}"], **quiet) for i in range(RUNS)]
    # By its first record a run has read every picture.
    while len(list(Path(scratch).glob("*/results.jsonl"))) < RUNS and all(run.poll() is None for run in runs):
        time.sleep(1)
    maps = [part for run in runs for part in run.memory_maps() if Path(part.path).parent.name == "pictures"]
    for run in runs:
        run.kill()
size = sum(Path(path).stat().st_size for path in {part.path for part in maps})
held, seen = sum(part.pss for part in maps), sum(part.rss for part in maps)
print(f"The cache has {size / 1e9:.2f} GB. {RUNS} runs see {seen / 1e9:.2f} GB of it, and hold {held / 1e9:.2f} GB.")
