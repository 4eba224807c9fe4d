"""Compare each algorithm with a baseline, paired by trial and test environment.

example:
  dbsharp compare --input_dir OUT --baseline ERM
"""

import argparse

from domainbed_sharp.scripts import flags


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    flags.add_input(parser)
    flags.add_format(parser)
    parser.add_argument("--baseline", default="ERM", help="an algorithm, or a row's label (default: ERM)")
    parser.add_argument("--metrics", nargs="+", help="default: accuracy and relative_flatness")
    parser.add_argument("--selection", default="iid", help="iid (default), loo, oracle, last or flat")
    args = parser.parse_args(argv)

    from domainbed_sharp.results.comparison import DEFAULT_METRICS, comparison_records, comparison_tables, comparisons
    from domainbed_sharp.results.formats import emit
    from domainbed_sharp.results.frame import read_results

    results = read_results(args.input_dir, args.include_unfinished)
    metrics = results.metrics(args.metrics, DEFAULT_METRICS)
    table, found = comparisons(results.checkpoints, args.baseline, args.selection, metrics)
    document = comparison_tables(table, args.selection, results.warnings_under([args.selection], found))
    return emit(args.format or "text", document, comparison_records(table, document), args.strict)
