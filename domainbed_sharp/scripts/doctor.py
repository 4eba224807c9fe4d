"""Say which DomainBed checkout was found, whether its seams fit, and whether it imports.

example:
  dbsharp doctor
"""

import argparse

from domainbed_sharp.engines import get_engine
from domainbed_sharp.engines.domainbed.checkout import SEAMS, find_checkout


def command(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.parse_args(argv)
    checkout = find_checkout()
    print(f"DomainBed: {checkout.root} (from {checkout.found_by})\nCommit: {checkout.commit() or 'unknown'}")
    problems = checkout.seam_problems()
    for seam in problems if "train script" in problems else SEAMS:
        print(f"Seam '{seam}': {'does not fit' if seam in problems else 'fits'}")
    engine = get_engine("domainbed")

    from domainbed_sharp.engines.engine import default_device

    versions = ", ".join(f"{name} {number}" for name, number in engine.provenance()["versions"].items())
    print(f"Imported {len(engine.bases)} algorithms and {len(engine.datasets)} datasets.")
    print(f"Versions: {versions}\nDevice: {default_device()}")
