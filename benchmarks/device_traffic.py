"""The bytes that a PACS step of 48 pictures sends to the GPU, counted on the pretend device of the tests.

python benchmarks/device_traffic.py DATA_DIR
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PRETEND = Path(__file__).parent.parent / "tests/pretend_cuda.py"


def sent(steps, *more, **environment):
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--dataset",
            "PACS",
            "--data_dir",
            sys.argv[1],
            "--steps",
            str(steps),
            "--bounds",
            "--output_dir",
            folder,
        ]
        flags += ["--hparams", '{"backbone": "mlp", "mlp_width": 4, "batch_size": 16}', *more]
        command = [sys.executable, PRETEND, "domainbed_sharp", "train", *flags]
        printed = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | environment)
    return int(re.search(r"'bytes to the device': (\d+)", printed.stderr)[1])


for title, more, environment in (
    ("DomainBed's loaders", [], {}),
    ("--fast, streamed", ["--fast"], {"DBSHARP_DEVICE_GB": "0"}),
    ("--fast, on the device", ["--fast"], {}),
):
    print(f"{title:22} {(sent(4, *more, **environment) - sent(2, *more, **environment)) / 2e3:9,.1f} kB a step")
