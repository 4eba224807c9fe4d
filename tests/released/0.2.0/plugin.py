"""A user's plugin, written against 0.2.0: a measure for an entry point, which also registers a bound."""

from domainbed_sharp.bounds import Bound
from domainbed_sharp.bounds.definition import Needs, defines
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.measures import Measure

KIND = Bound("estimate", "source")


class Count(Measure):
    """The number of weights."""

    def __call__(self, model, params, batches):
        return sum(p.numel() for p in params)


@defines(KIND, Needs.LOGITS, ("zero_one",), False, 1)
def quarter(evidence, env, loss):
    """A guess that reads nothing."""
    return KIND.of(0.25, {})


BOUNDS["quarter"] = quarter
