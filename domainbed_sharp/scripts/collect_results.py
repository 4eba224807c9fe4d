"""Print the tables of one or several sweeps: accuracy beside sharpness and bounds.

Like DomainBed's script, it also leaves results.txt (or results.tex) in a single --input_dir, in DomainBed's
layout.

example:
  dbsharp collect_results --input_dir OUT --selection iid --metrics accuracy kappa --format markdown
"""

import argparse
import sys
from pathlib import Path

from domainbed_sharp.scripts import flags
from domainbed_sharp.scripts.main import main


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    flags.add_input(parser)
    flags.add_format(parser)
    parser.add_argument("--latex", action="store_true", help="the same as --format latex")
    parser.add_argument(
        "--metrics", nargs="+", help="accuracy, a measure, a bound or another name from `dbsharp list`; or all"
    )
    parser.add_argument("--selection", nargs="+", help="of iid, loo, ood, oracle, last and flat (default: all)")
    flags.add_select_by(parser)
    parser.add_argument("--auto_lr", action="store_true", help="DomainBed's rule for ERM++'s two-phase runs")
    flags.add_by_trial(parser)
    args = parser.parse_args(argv)
    form = args.format or ("latex" if args.latex else "text")

    from domainbed_sharp.results.analysis.frame import read_results
    from domainbed_sharp.results.tables.collected import partial_averages, result_tables
    from domainbed_sharp.results.tables.formats import emit
    from domainbed_sharp.results.tables.legacy import write_legacy
    from domainbed_sharp.results.tables.summary import summaries_of, tidy

    results = read_results(
        args.input_dir, args.include_unfinished, args.auto_lr, metrics=args.metrics, select_by=args.select_by
    )
    default = ["accuracy"] if args.auto_lr else None if form in ("csv", "json") else results.main_metrics
    metrics = results.metrics(args.metrics, default)
    rules = args.selection or (["iid"] if args.auto_lr else results.rules)
    summaries = summaries_of(results, rules, metrics, args.by_trial)
    more = list(partial_averages(results))
    if len(args.input_dir) == 1 and (args.latex or form in ("text", "latex")):
        more += write_legacy(results, Path(args.input_dir[0]), args.latex or form == "latex", args.auto_lr)
    document = result_tables(results, summaries, results.warnings_under(rules, more))
    return emit(form, document, tidy(results, summaries, document), args.strict)


if __name__ == "__main__":
    main(["collect_results", *sys.argv[1:]])
