"""Say which DomainBed checkout was found, whether its seams fit, and whether it imports.

example:
  dbsharp doctor
"""

import argparse

from domainbed_sharp.catalogues import get_catalogue
from domainbed_sharp.catalogues.domainbed.checkout import SEAMS, find_checkout


def command(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.parse_args(argv)
    checkout = find_checkout()
    commit = checkout.git_state()["domainbed_commit"]
    print(f"DomainBed: {checkout.root} (from {checkout.found_by})\nCommit: {commit or 'unknown'}")
    problems = checkout.seam_problems()
    for seam in problems if "train script" in problems else SEAMS:
        print(f"Seam '{seam}': {'does not fit' if seam in problems else 'fits'}")
    catalogue = get_catalogue("domainbed")

    from domainbed_sharp.catalogues.catalogue import default_device

    versions = ", ".join(f"{name} {number}" for name, number in catalogue.provenance()["versions"].items())
    print(f"Imported {len(catalogue.bases)} algorithms and {len(catalogue.datasets)} datasets.")
    print(f"Versions: {versions}\nDevice: {default_device()}")
