"""The size beyond which a sweep is taken for a mistake."""

import math

from domainbed_sharp.errors import UserError
from domainbed_sharp.sweep.spec import SCOPED, Spec

MAX_JOBS = 200_000


def check_count(n_jobs: int) -> int:
    if n_jobs > MAX_JOBS:
        count = f"{n_jobs:,}" if n_jobs < 10**15 else "10^15"
        raise UserError(
            f"This sweep has at least {count} jobs, and the limit is {MAX_JOBS:,}. "
            "Use fewer trials, draws or grid values, or split it."
        )
    return n_jobs


def check_plain_size(spec: Spec) -> None:
    """Refuse what is too large whatever the datasets are, before any engine is imported."""
    overridden = {key for scope in ("dataset", "algorithm") for values in spec[scope].values() for key in values}
    fixed = {key: spec[key] for key in SCOPED if key in spec and key not in overridden}
    draws = fixed.get("n_hparams", 1) - spec.get("n_hparams_from", 0) if "n_hparams_from" not in overridden else 1
    points = math.prod(map(len, fixed.get("grid", {}).values())) if not {"hparams", "search"} & overridden else 1
    pairs = len(set(spec.get("datasets", "x"))) * len(set(spec.get("algorithms", "x")))
    check_count(fixed.get("n_trials", 1) * draws * max(points, pairs))
