"""Ask how well each measure and bound predicts target accuracy, and how the bounds cover the error.

example:
  dbsharp correlate --input_dir OUT --metrics relative_flatness entropy disagreement
"""

import argparse

from domainbed_sharp.scripts import flags


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    flags.add_input(parser)
    flags.add_format(parser)
    parser.add_argument("--metrics", nargs="+", help="default: every measure and bound")
    flags.add_step(parser)
    args = parser.parse_args(argv)

    from domainbed_sharp.results.analysis.frame import read_results
    from domainbed_sharp.results.analysis.prediction import predict
    from domainbed_sharp.results.tables.formats import emit
    from domainbed_sharp.results.tables.prediction import prediction_records, prediction_tables

    results = read_results(args.input_dir, args.include_unfinished, metrics=args.metrics or ["all"])
    prediction = predict(results, args.metrics, args.step)
    warnings = results.warnings_under(["iid"], prediction.warnings)
    document = prediction_tables(results, prediction, results.metrics(args.metrics, ["relative_flatness"]), warnings)
    return emit(args.format or "text", document, prediction_records(prediction, document), args.strict)
