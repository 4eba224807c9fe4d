"""`dbsharp COMMAND`."""

import argparse
import errno
import io
import os
import sys
from importlib import import_module
from typing import NoReturn
from urllib.error import URLError

from domainbed_sharp import __version__
from domainbed_sharp.errors import RunFailed, Stopped, UserError, describe, unknown

TASKS = {
    "start": {
        "demo": "run a small real sweep on embedded data",
        "link": "remember where your DomainBed checkout is",
        "doctor": "say which DomainBed was found, and try it on a tiny run",
        "list": "list the algorithms, measures, bounds and datasets",
    },
    "train and measure": {
        "train": "train one run and measure it",
        "sweep": "launch a sweep, or see how it stands",
        "measure": "add sharpness and bounds to runs that are already trained",
        "combine": "add ensembles and soups of a sweep's runs",
        "cache": "list or clear the decoded pictures and frozen features",
    },
    "read the results": {
        "collect_results": "print the tables of a sweep",
        "compare": "compare algorithms with a baseline, in pairs",
        "correlate": "ask how well each measure and bound predicts target accuracy",
        "hparams": "show the hyper-parameters and the runs that won",
        "report": "write tables, figures and findings as one HTML page",
    },
    "a new domain": {
        "predict": "classify a folder without labels, and estimate the error on it",
        "certify": "turn a few labels into a guaranteed limit on that error",
    },
    "write a paper": {
        "table": "print one table as LaTeX, Markdown or CSV",
        "plot": "draw one figure",
        "landscape": "draw the loss around or between runs",
        "study": "run a synthetic experiment of the papers",
    },
}
COMMANDS = {name: text for commands in TASKS.values() for name, text in commands.items()}
MENDS = {
    errno.ENOSPC: "Free some space and run the command again; earlier results are intact.",
    errno.EDQUOT: "Free some of your quota and run the command again; earlier results are intact.",
    errno.EACCES: "Choose a folder that you may use, or change its permissions.",
    errno.EROFS: "Choose a folder that you may write to.",
}


def main(argv: list[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables hold ± and τ, which a cluster's locale may lack. A file gets UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    sys.exit(run(sys.argv[1:] if argv is None else argv))


def run(argv: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("\nInterrupted. Finished runs are kept; the same command continues.", file=sys.stderr)
        return 130
    except Stopped as stop:
        print(f"\n{stop}", file=sys.stderr)
        return 128 + stop.number
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if isinstance(error, URLError):
            print(f"error: A download failed ({error.reason}). Fetch the weights once with a network.", file=sys.stderr)
            return 2
        where = f": {error.filename}" if error.filename else ""
        mend = MENDS.get(error.errno or 0, "Check the path, and the disk that it is on.")
        print(f"error: {error.strerror or error}{where}. {mend}", file=sys.stderr)
        return 2
    except (UserError, RunFailed) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        listing = "\n\n".join(
            "\n".join([f"{task}:", *(f"  {name:17}{text}" for name, text in commands.items())])
            for task, commands in TASKS.items()
        )
        parser = argparse.ArgumentParser(
            "dbsharp",
            usage="dbsharp COMMAND [--help] ...",
            description=f"Flat minima, sharpness and bounds for DomainBed.\n\n{listing}",
            epilog="example:\n  dbsharp demo",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("--version", action="version", version=f"domainbed_sharp {__version__}")
        parser.parse_args(argv)
        parser.print_help()
        return 0
    if argv[0] not in COMMANDS:
        raise UserError(unknown("command", argv[0], COMMANDS))
    module = import_module(f"{__package__}.{argv[0]}")
    description, _, example = str(module.__doc__).partition("example:")
    parser = argparse.ArgumentParser(
        f"dbsharp {argv[0]}",
        description=description,
        epilog=f"example:{example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return module.command(parser, argv[1:]) or 0
