"""Flags that several commands share."""

import argparse
from dataclasses import fields
from typing import Any

from domainbed_sharp.records.job import ENGINES
from domainbed_sharp.records.settings import HookSettings


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if value is not None}


def add_switch(parser: Any, name: str, text: str) -> None:
    parser.add_argument(f"--{name}", action="store_true", default=None, help=text)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=ENGINES, help="whose train loop runs (default: domainbed)")
    add_switch(parser, "fast", "feed data from memory with few workers; draws other batches than DomainBed")


def add_hook(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what is measured")
    for field in fields(HookSettings):
        kind, text = field.metadata["kind"], field.metadata["help"]
        if kind is bool:
            add_switch(group, field.name, text)
        elif kind is list:
            group.add_argument(f"--{field.name}", nargs="*", metavar="NAME", help=text)
        else:
            group.add_argument(f"--{field.name}", type=kind, help=text)


def take_hook(values: dict[str, Any]) -> dict[str, Any]:
    """Remove the hook's settings from `values`, and return them."""
    return {field.name: values.pop(field.name) for field in fields(HookSettings) if field.name in values}


def add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input_dir", nargs="+", action="extend", required=True, metavar="DIR", help="sweeps or runs, joined"
    )
    parser.add_argument("--include_unfinished", action="store_true", help="also count runs without `done`")


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=["text", "markdown", "latex", "csv", "json"], help="default: text")
