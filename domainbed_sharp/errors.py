"""How a user's mistake is reported."""

import difflib
import signal
import sys
import traceback
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. Commands print it without a traceback and exit with status 2."""


class RunFailed(Exception):
    """A failure that is stored in the run's folder. Commands print it and exit with status 1."""


class Stopped(BaseException):
    """A signal ended the work, after it was saved where it can be. Commands exit with 128 plus its number."""

    def __init__(self, number: int, outcome: str = "Finished runs are kept") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {outcome}; the same command continues.")
        self.number = number


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a name that is not among `known`, with the nearest names.

    >>> unknown("dataset", "pacs", ["PACS", "VLCS"])
    "Unknown dataset 'pacs'. Did you mean PACS?"
    """
    by_lower = {candidate.lower(): candidate for candidate in known}
    name = name[:80]
    near = [name.lower()] if name.lower() in by_lower else difflib.get_close_matches(name.lower(), by_lower, n=3)
    if near:
        return f"Unknown {kind} {name!r}. Did you mean {' or '.join(by_lower[n] for n in near)}?"
    return f"Unknown {kind} {name!r}. Choose from: {', '.join(by_lower.values())}."


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "run"), counted(0, "job"), counted(1200, "picture")
    ('1 run', '0 jobs', '1,200 pictures')
    """
    return f"{count:,} {noun}{'s' * (count != 1)}"


def refuse(problems: Iterable[str], heading: str) -> None:
    """Raise one error that lists every problem, if there is any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise UserError(f"{heading}: {distinct[0]}")
    if distinct:
        raise UserError("\n  - ".join([f"{heading} ({len(distinct)} mistakes):", *distinct]))


def describe(error: BaseException) -> str:
    """An exception as the text that is stored with a failed run."""
    if not isinstance(error, (UserError, RunFailed, Stopped)):
        return f"{type(error).__name__}: {error}"
    # A loader process wraps the message in its traceback.
    return str(error).rpartition(f"{__name__}.UserError: ")[2].strip()


def noted_failure(what: str, error: Exception, failures: list[str]) -> str:
    """For a failure that costs one value and no more: log it once, add it to `failures`, and return its text."""
    text = f"{what} failed: {describe(error)}"
    if text not in failures:
        traceback.print_exception(error)
        failures.append(text)
    return text


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
