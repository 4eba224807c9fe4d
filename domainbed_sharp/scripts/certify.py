"""Give an exact upper limit on a model's error, from the to_label.csv that you have filled in.

A blank or deleted row counts as an error, so that skipping hard pictures cannot improve the limit.

example:
  dbsharp certify --input_dir OUT
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path


def command(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--input_dir", type=Path, required=True, help="the --output_dir of `dbsharp predict`")
    parser.add_argument("--delta", type=float, help="each limit may fail this often (default: as in `predict`)")
    parser.add_argument("--format", choices=["text", "json"], default="text")
    args = parser.parse_args(argv)

    from domainbed_sharp.trained.new_domain.certificate import certify

    found = certify(args.input_dir, args.delta)
    print(json.dumps(asdict(found), indent=1) if args.format == "json" else "\n".join([*found.notes, found.sentence]))
