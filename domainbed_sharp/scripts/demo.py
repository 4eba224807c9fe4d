"""Train ERM, SAM and SWAD on rotated digits, then print a table, say what it shows, and write the report.

It needs no network, no data and no DomainBed. Its spec is left in the folder as demo.toml: copy it to start your own.

example:
  dbsharp demo --output_dir demo_output
"""

import argparse
from pathlib import Path

from domainbed_sharp.scripts.main import run
from domainbed_sharp.store import outputs

DATASET, SELECTION = "RotatedMNIST5k", "last"
SPEC = f"""engine = "standalone"
datasets = ["{DATASET}"]
algorithms = ["ERM", "SAM", "SWAD"]
test_envs = [0]
n_hparams = 1
n_trials = 6
steps = 1001
checkpoint_freq = 250
skip_model_save = true
hparams = {{ backbone = "mlp", batch_size = 16 }}
hook = {{ bounds = ["robust_tight", "disagreement", "atc"] }}
"""
INTRODUCTION = "Each model was trained on digits that are rotated by 15° to 75°, and tested on upright ones."


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--output_dir", type=Path, default="demo_output", help="default: demo_output")
    folder = parser.parse_args(argv).output_dir
    outputs.check_replaceable(report := folder / "report.html")
    outputs.write(spec := folder / "demo.toml", SPEC.encode(), sign=SPEC.encode())
    if status := run(["sweep", "launch", f"--spec={spec}", f"--output_dir={folder}", "--skip_confirmation"]):
        return status

    from domainbed_sharp.results.analysis.frame import read_results
    from domainbed_sharp.results.report.page import Report
    from domainbed_sharp.results.tables.text import as_text, wrapped

    found = Report(read_results([folder], rules=[SELECTION]), None, SELECTION)
    found.write(report)
    print(f"\n{INTRODUCTION}\n\n{as_text(found.table)}")
    for question, answer in found.answers(DATASET).items():
        print(*wrapped(f"- {question}: {answer}"), sep="\n")
    print(f"\nThe report, with every table and figure, is {report}.")
    return 0
