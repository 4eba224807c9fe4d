"""The jobs of a spec, with DomainBed's seeds and folder names."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from domainbed_sharp.algorithms.recipe import every_hparam
from domainbed_sharp.errors import UserError, unknown, warn
from domainbed_sharp.host import checks
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.host.idle import NEW
from domainbed_sharp.job.arguments import PLACE_ARGS
from domainbed_sharp.job.config import Title
from domainbed_sharp.job.search import GRID_SEARCH, grid_size
from domainbed_sharp.job.seeds import seed_hash
from domainbed_sharp.job.typed import parse_hparams
from domainbed_sharp.store.job import Job
from domainbed_sharp.sweep import widening
from domainbed_sharp.sweep.limits import check_count
from domainbed_sharp.sweep.spec import Spec, SweepOptions, Table
from domainbed_sharp.train.trackers import tracker_problems


@dataclass(frozen=True)
class Block:
    """The jobs of one dataset and algorithm."""

    options: SweepOptions  # with that pair's sections applied
    shared: Job  # what its jobs have in common
    test_envs: list[list[int]]

    @property
    def hparams_seeds(self) -> range:
        return range(self.options.n_hparams_from, self.options.n_hparams or grid_size(self.options.search))

    def __len__(self) -> int:
        draws = max(0, self.hparams_seeds.stop - self.hparams_seeds.start)
        return check_count(self.options.n_trials * draws * len(self.test_envs) * grid_size(self.options.grid))

    def hparams(self) -> Iterator[str | None]:
        """The --hparams of each grid point. A flag's own text is kept, since DomainBed hashes it."""
        grid, search = self.options.grid, self.options.search
        for point in product(*grid.values()):
            values = self.options.hparams | dict(zip(grid, point, strict=True))
            values |= {GRID_SEARCH: search} if search else {}
            yield json.dumps(values | self.shared.typed, sort_keys=True) if values else self.shared.hparams

    def draws(self, earlier: Sequence[Title]) -> list[widening.Draw]:
        """`earlier` are the jobs that were launched before."""
        own = {
            (each.hparams, each.hparams_seed)
            for each in earlier
            if (each.dataset, each.algorithm) == (self.shared.dataset, self.shared.algorithm)
            if isinstance(each.hparams, str) and GRID_SEARCH in each.hparams
        }
        typed, whole = {draw: parse_hparams(draw[0]) for draw in sorted(own)}, not self.options.n_hparams
        return [draw for text in self.hparams() for draw in widening.draws(text, self.hparams_seeds, typed, whole)]

    def job(self, base: str, test_envs: list[int], hparams: str | None, hparams_seed: int, trial: int) -> Job:
        # The base's seed, so that SWAD starts from the weights and batches of ERM.
        seed = seed_hash(self.shared.dataset, base, test_envs, hparams_seed, trial)
        job = self.shared.with_(test_envs=test_envs, hparams_seed=hparams_seed, trial_seed=trial, seed=seed)
        return job.with_(hparams=hparams) if hparams else job.without("hparams")


def folder_name(job: Job) -> str:
    """The name that DomainBed's sweep gives the job's folder."""
    hashed = {name: value for name, value in job.given_args.items() if name == "data_dir" or name not in PLACE_ARGS}
    return hashlib.md5(json.dumps(hashed, sort_keys=True).encode()).hexdigest()


def in_folder(job: Job, path: Path) -> Job:
    return job.with_(output_dir=str(path))


def expand(
    spec: Spec, catalogue: Catalogue, need_data: bool, strict: bool, earlier: Sequence[Title] = ()
) -> tuple[list[Job], list[str]]:
    """The jobs of a spec, or every mistake in it. `strict` makes an unknown hyper-parameter one."""
    options, shared = spec.resolved()
    datasets = list(dict.fromkeys(options.datasets or catalogue.defaults()[0]))
    algorithms = list(dict.fromkeys(options.algorithms or catalogue.defaults()[1]))
    problems = checks.settings_problems(shared.settings)
    for scope, chosen, every in zip(
        ("dataset", "algorithm"), (datasets, algorithms), catalogue.defaults(), strict=True
    ):
        # A flag may choose part of a spec, which leaves the other parts' sections unused but not wrong.
        names = list(dict.fromkeys([*chosen, *spec.file.get(f"{scope}s", every)]))
        problems += [unknown(f"section [{scope}.NAME]", name, names) for name in spec.file[scope] if name not in names]
    problems += tracker_problems(shared.log)
    problems += (unreadable := checks.caught(lambda: parse_hparams(spec.hparams_text)))
    blocks: list[Block] = []
    for dataset, algorithm in product(datasets, algorithms):
        wrong = checks.name_problems(catalogue, dataset, algorithm)
        try:
            blocks += [] if wrong else [_block(spec, catalogue, dataset, algorithm)]
        except UserError as error:
            wrong.append(str(error))
        problems += wrong
    check_count(sum(map(len, blocks)))

    given: Table = {}
    for block in () if unreadable else blocks:
        problems += _block_problems(block, catalogue)
        given |= block.options.hparams | block.options.grid | block.options.search | block.shared.typed
    for block in {block.shared.dataset: block for block in blocks}.values() if need_data else ():
        problems += checks.data_problems(catalogue, block.shared, options.output_dir)
    for message in checks.quoted_switches(given):
        warn(message)
    # A name that only a part of the spec knows is right also when a flag leaves that part out.
    whole = [
        (a, d)
        for d in spec.file.get("datasets", datasets)
        for a in spec.file.get("algorithms", catalogue.defaults()[1] if strict else ())
    ]
    pairs = [(b.shared.algorithm, b.shared.dataset) for b in blocks]
    pairs += [pair for pair in whole if not checks.name_problems(catalogue, *pair[::-1])]
    for message in checks.unknown_hparams(catalogue, given, list(dict.fromkeys(pairs))) if blocks else ():
        problems.append(message) if strict else warn(f"{message} It has no effect unless your own code reads it.")
    for name in _of_no_algorithm(options, pairs, catalogue) if blocks else ():
        message = f"{name} has no effect: it belongs to another algorithm. Leave it out."
        problems.append(message) if name in NEW else warn(message)
    if problems:
        return [], problems
    draws = [block.draws(earlier) for block in blocks]
    jobs = [
        catalogue.as_trained(block.job(base, envs, *draw, trial))
        for trial in range(max(block.options.n_trials for block in blocks))
        for block, own in zip(blocks, draws, strict=True)
        if trial < block.options.n_trials
        for base in [catalogue.recipe(block.shared.algorithm).base]
        for envs, draw in product(block.test_envs, own)
    ]
    named = {folder_name(job): job for job in jobs}
    return [in_folder(job, Path(options.output_dir, name)) for name, job in named.items()], []


def _of_no_algorithm(options: SweepOptions, pairs: list[tuple[str, str]], catalogue: Catalogue) -> list[str]:
    """The hyper-parameters of our algorithms that `_block` would drop from every job."""
    names = {*options.hparams, *options.grid, *options.search} & {each.name for each in every_hparam()}
    return sorted(name for name in names if not any(name in catalogue.registry_hparams(*pair, None) for pair in pairs))


def _block(spec: Spec, catalogue: Catalogue, dataset: str, algorithm: str) -> Block:
    asked, shared = spec.resolved(dataset, algorithm)
    # DomainBed's sweep passes these three always, and the others only where they are set.
    given = {"data_dir", "task", "holdout_fraction", *(name for name in shared.given if getattr(shared, name))}
    shared = replace(shared, given=frozenset(given))
    shared = shared.with_(dataset=dataset, algorithm=algorithm, hparams=spec.hparams_text)
    # Another algorithm's hyper-parameter would only repeat this one's runs under new names.
    others = {h.name for h in every_hparam()} - set(catalogue.registry_hparams(algorithm, dataset, None))
    options = replace(
        asked,
        hparams=_without(asked.hparams, others),
        grid=_without(asked.grid, others),
        search=_without(asked.search, {*others, *shared.typed}),
        n_hparams=asked.n_hparams or (None if asked.grid or asked.search else 20),
    )
    wanted = options.test_envs
    if catalogue.recipe(algorithm).is_untrained:
        options = replace(options, n_hparams=1, n_hparams_from=0)
        wanted = "single" if wanted == "pairs" else wanted
    if isinstance(wanted, tuple):
        return Block(options, shared, [sorted(e) if isinstance(e, list) else [e] for e in wanted])
    outline = catalogue.outline(dataset, shared.data_dir)
    if not outline.names:
        raise UserError(f"{dataset} does not list its ENVIRONMENTS. Add them, or give --test_envs.")
    sets = outline.targets(shared.val_envs)
    # The pairs serve `loo`, which needs every other environment as a source.
    if wanted == "pairs" and len(sets) == len(outline.names) > 2 and not outline.pools:
        sets = [sorted({first, second}) for first in range(len(sets)) for second in range(first, len(sets))]
    return Block(options, shared, sets or outline.targets(()))


def _without(table: Table, names: set[str]) -> Table:
    return {name: value for name, value in table.items() if name not in names}


def _block_problems(block: Block, catalogue: Catalogue) -> list[str]:
    """Checks each set of test environments and each grid value once, not every combination."""
    if not block.hparams_seeds:
        return [f"n_hparams ({block.hparams_seeds.stop}) must exceed n_hparams_from ({block.hparams_seeds.start})."]
    first = next(block.hparams())
    choices = [(envs, first) for envs in block.test_envs]
    for name, values in (block.options.grid | block.options.search).items():
        choices += [(block.test_envs[0], json.dumps(parse_hparams(first) | {name: value})) for value in values]
    jobs = (block.job("ERM", envs, hparams, 0, 0) for envs, hparams in choices)
    found: list[str] = []
    for job in jobs:
        with suppress(UserError):  # which is among its problems
            job = catalogue.as_trained(job)
        found += checks.job_problems(catalogue, job)
    return found
