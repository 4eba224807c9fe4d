"""Draw one figure for a paper, at a column's width.

  curves       accuracy and sharpness over training
  layers       the sharpness of each block of the network
  hparam       a metric against one or several hyper-parameters
  scatter      sharpness against target accuracy, for each target or each dataset
  terms        the terms of the robust bound, by algorithm and target
  bounds       each bound against the true error
  forest       paired differences from a baseline, with their intervals
  confusion    which classes the selected models take for which
  reliability  their accuracy against their confidence

example:
  dbsharp plot forest --input_dir OUT --output forest.pdf
"""

import argparse
from dataclasses import fields
from pathlib import Path

from domainbed_sharp.errors import UserError
from domainbed_sharp.scripts import flags
from domainbed_sharp.store import outputs
from domainbed_sharp.store.warnings import show


def command(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    kinds = ["curves", "layers", "hparam", "scatter", "terms", "bounds", "forest", "confusion", "reliability"]
    parser.add_argument("kind", choices=kinds)
    flags.add_input(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a .pdf, .svg or .png")
    parser.add_argument("--metrics", nargs="+", help="a panel for each, as NAME[.TERM][@WHERE]")
    parser.add_argument("--algorithms", nargs="+", metavar="LABEL", help="the rows to draw, in this order")
    parser.add_argument("--dataset", help="needed where the sweep has several, except for `scatter`")
    parser.add_argument("--test_envs", nargs="+", metavar="E", help="the targets, by name or number (default: all)")
    parser.add_argument("--hparam", nargs="+", help="for `hparam` (default: the only one that varies)")
    parser.add_argument("--baseline", default="ERM", help="for `forest` (default: ERM)")
    flags.add_selection(parser)
    parser.set_defaults(selection=None)  # `hparam`, `scatter` and `bounds` then draw every run
    flags.add_step(parser)
    parser.add_argument("--width", type=float, default=3.3, help="in inches (default: 3.3)")
    args = parser.parse_args(argv)
    if not 2 <= args.width <= 20:
        raise UserError(f"--width must be from 2 to 20 inches, not {args.width}.")

    from domainbed_sharp.results.analysis.frame import read_results
    from domainbed_sharp.results.figures import layouts, plotting

    plotting.format_of(args.output)
    outputs.check_replaceable(args.output)
    options = layouts.Options(**{field.name: getattr(args, field.name) for field in fields(layouts.Options)})
    results = read_results(
        args.input_dir,
        args.include_unfinished,
        metrics=args.metrics,
        with_hparams=args.kind == "hparam",
        select_by=args.select_by,
        rules=None if args.kind == "curves" else [options.rule],
    )
    plotting.save_as(layouts.draw(args.kind, results, options), args.output)
    warnings, notes = layouts.remarks_on(args.kind, results, options)
    show([*results.notes, *notes], "note")
    show(warnings := results.warnings_under([options.rule], warnings, args.dataset))
    print(f"Wrote {args.output}")
    return int(args.strict and bool(warnings))
