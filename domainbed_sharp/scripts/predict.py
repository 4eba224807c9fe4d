"""Classify a folder of pictures that have no labels, and estimate and bound the error on them.

It writes predictions.csv and error.json. With --to_label it also draws a random sample into to_label.csv, from
which `dbsharp certify` gives a guarantee once you have labelled it. It never replaces a file that you have edited.

example:
  dbsharp predict --run RUN --images FOLDER --output_dir OUT --to_label 75
"""

import argparse
from pathlib import Path

from domainbed_sharp.scripts import flags


def command(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--run", type=Path, required=True, help="a finished run, a soup or an ensemble")
    parser.add_argument("--images", type=Path, required=True, help="a folder of pictures, flat or nested")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--to_label", type=flags.count, metavar="N", help="draw N pictures for you to label")
    parser.add_argument("--delta", type=float, help="each bound may fail this often (default: as before, or 0.05)")
    parser.add_argument("--seed", type=flags.whole, help="draws the sample (default: as before, or 0)")
    flags.add_step(parser)
    flags.add_data_dir(parser)
    flags.add_trust(parser)
    args = parser.parse_args(argv)

    from domainbed_sharp.networks.python_modules import trusting_code
    from domainbed_sharp.trained.new_domain.predicting import Request, predict_folder

    with trusting_code(vars(args).pop("trust_code")):
        print(*predict_folder(Request(**vars(args))), sep="\n")
