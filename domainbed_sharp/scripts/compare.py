"""Compare each algorithm with a baseline, paired by trial and test environment.

example:
  dbsharp compare --input_dir OUT --baseline ERM
"""

import argparse
import sys

from domainbed_sharp.scripts import flags


def command(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    flags.add_input(parser)
    flags.add_format(parser)
    parser.add_argument("--baseline", default="ERM", help="an algorithm, or a row's label (default: ERM)")
    parser.add_argument("--metrics", nargs="+", help="default: accuracy and relative_flatness")
    parser.add_argument("--selection", default="iid", help="iid (default), loo, oracle, last or flat")
    args = parser.parse_args(argv)

    from domainbed_sharp.results.comparison import DEFAULT_METRICS, compare, comparison_tables
    from domainbed_sharp.results.formats import render
    from domainbed_sharp.results.frame import read_results

    results = read_results(args.input_dir, args.include_unfinished)
    metrics = results.metrics(args.metrics, DEFAULT_METRICS)
    table = compare(results.checkpoints, args.baseline, selection=args.selection, metrics=metrics)
    sys.stdout.write(render(args.format or "text", comparison_tables(table, args.selection), table.to_dict("records")))
