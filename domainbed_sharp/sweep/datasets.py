"""Opening a launch's datasets, to refuse what is wrong with their splits and to say what they are."""

import io
import os
import sys
from contextlib import redirect_stderr
from dataclasses import replace

from domainbed_sharp.data.split_checks import SplitCheck, description_lines
from domainbed_sharp.errors import UserError
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.warnings import WarningRecord, listening, summed

MAX_POOLED = 2_000_000  # pictures, summed over the targets of a dataset whose environments depend on them


def try_splits(jobs: list[Job], catalogue: Catalogue) -> list[WarningRecord]:
    """Try the splits of the datasets of files that are on this machine.

    Each run checks its own again before it trains.
    """
    found: list[WarningRecord] = []
    for name in dict.fromkeys(job.dataset for job in jobs if os.path.exists(job.data_dir or "")):
        if "MNIST" in name:  # which takes long to open, and which each seed deals anew
            continue
        own = {(job.test_envs, job.val_envs): job for job in reversed(jobs) if job.dataset == name}
        try:
            with forked_generators(), listening(found.append), redirect_stderr(io.StringIO()):
                checks = _checks([own[key] for key in sorted(own)], catalogue)
        except UserError:
            raise
        except Exception:  # a fork's dataset may need something that only its train.py gives it
            continue
        found += (warning for check in checks for warning in check.warnings)
        if checks:
            print(*description_lines(name, checks), sep="\n", file=sys.stderr)
    return summed(found)


def _checks(jobs: list[Job], catalogue: Catalogue) -> list[SplitCheck]:
    dataset, checks = None, list[SplitCheck]()
    for job in (replace(job, protocol=catalogue.protocol(job)) for job in jobs):
        if dataset is None or job.protocol.test_domains:
            if dataset and len(checks) * sum(map(len, dataset.datasets)) > MAX_POOLED:
                break
            dataset = catalogue.open_dataset(job, catalogue.hparams(job))
        checks.append(SplitCheck(dataset, catalogue.splits(dataset, job), job))
    return checks
