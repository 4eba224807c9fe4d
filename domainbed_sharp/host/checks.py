"""Everything that can be found wrong with a job before it starts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from domainbed_sharp.algorithms import optimization
from domainbed_sharp.algorithms.hparams import HParam
from domainbed_sharp.algorithms.recipe import every_hparam
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.data.outline import MAX_DOMAINS
from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.host.pairings import pairing_problems
from domainbed_sharp.host.protocols import DOMAINS_PER_STEP, protocol_problems
from domainbed_sharp.job.arguments import TRAIN_DEFAULTS
from domainbed_sharp.job.search import GRID_POINT, GRID_SEARCH, searched_grid
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.networks.plan import KEYS, chosen_backbone
from domainbed_sharp.store import warnings
from domainbed_sharp.store.job import Job

TASKS = ("domain_generalization", "domain_adaptation")
IMAGE_SIZE = HParam("image_size", 224, low=8, high=1024)
COMMON = (HParam("batch_size", 1, low=1), HParam("lr", 0.0), HParam("weight_decay", 0.0))
# Those of DomainBed's own that end in a crash beyond these limits.
DOMAINBEDS = (
    HParam("mixup_alpha", 0.2, low=1e-9),
    *(HParam(name, 0.0, high=1) for name in ("resnet_dropout", "mlp_dropout", "beta1")),
    *(HParam(name, 0.0, high=1) for name in ("rsc_f_drop_factor", "rsc_b_drop_factor")),
    *(HParam(name, 1, low=1) for name in ("mlp_width", "n_meta_test")),
)
QUOTED_TRUE = ("True", "true")  # as published commands have it


def caught(check: Callable[[], Any]) -> list[str]:
    try:
        check()
    except UserError as error:
        return [str(error)]
    return []


def settings_problems(settings: HookSettings) -> list[str]:
    return [
        *settings.problems(),
        *(unknown("bound", name, BOUNDS) for name in settings.bounds or () if name not in BOUNDS),
        *(unknown("measure", name, MEASURES) for name in settings.measures if name not in MEASURES),
    ]


def name_problems(catalogue: Catalogue, dataset: str, algorithm: str) -> list[str]:
    return [
        *caught(lambda: catalogue.dataset_class(dataset)),
        *caught(lambda: catalogue.recipe(algorithm).base_class(catalogue.bases)),
    ]


def job_problems(catalogue: Catalogue, job: Job) -> list[str]:
    names = name_problems(catalogue, job.dataset, job.algorithm)
    found = [*names, *job.problems(), *settings_problems(job.settings), *job.execution.problems()]
    if catalogue.loop(job) == "native":
        found += _native_problems(job)
    else:
        found += _script_problems(catalogue, job) if catalogue.checkout else ()
        native_only = {"save_minutes": job.save_minutes, "eval_samples": job.execution.eval_samples}
        found += [
            f"--{name} needs the native loop, and this run would use your train.py. Add --loop native."
            for name, value in native_only.items()
            if value is not None
        ]
    envs = caught(lambda: _check_test_envs(catalogue, job)) if job.dataset in catalogue.datasets else []
    found += envs
    if not (names or envs):
        found += caught(lambda: found.extend(protocol_problems(catalogue, job, catalogue.hparams(job))))
    if not names:
        found += caught(lambda: found.extend(_hparam_problems(catalogue, job, catalogue.hparams(job))))
    return found


def data_problems(catalogue: Catalogue, job: Job, output_dir: str) -> list[str]:
    """The problems that show only by reading the files, so a sweep asks once for each dataset."""
    if (name := job.dataset) not in catalogue.datasets:
        return []
    return caught(lambda: catalogue.check_data(name, job.data_dir, output_dir))


def _script_problems(catalogue: Any, job: Job) -> Iterator[str]:
    for name, value in job.given_args.items():
        if f"--{name}" not in catalogue.script_flags and value != TRAIN_DEFAULTS.get(name, value):
            yield f"This checkout's train.py has no flag --{name}. Leave it out, or add --loop native."


def _native_problems(job: Job) -> Iterator[str]:
    if job.fork_flags:
        yield (
            f"The native loop has no flag {job.fork_flags[0]}. See `dbsharp train --help`; a fork's own flags "
            "need --loop script."
        )
    if job.task not in TASKS:
        yield unknown("task", job.task, TASKS)


def _check_test_envs(catalogue: Catalogue, job: Job) -> None:
    names = catalogue.environment_names(job.dataset, job.data_dir)
    listed = warnings.listed((f"{index} ({name})" for index, name in enumerate(names)), most=MAX_DOMAINS)
    for env in job.test_envs if names else ():
        if not 0 <= env < len(names):
            raise UserError(f"{job.dataset} has no test environment {env}. Choose from {listed}.")
    if names and len(set(job.test_envs)) == len(names):
        raise UserError(f"--test_envs holds out all of {job.dataset}. Leave one environment to train on.")


def _hparam_problems(catalogue: Catalogue, job: Job, hparams: dict[str, Any]) -> Iterator[str]:
    recipe = catalogue.recipe(job.algorithm)
    registered = catalogue.registry_hparams(job.algorithm, job.dataset, None)
    for hparam in (*COMMON, *DOMAINBEDS, *[IMAGE_SIZE] * (IMAGE_SIZE.name not in registered), *recipe.search_space()):
        if hparam.name in hparams and (problem := hparam.problem(hparams[hparam.name])):
            yield problem
    for name, default in registered.items():
        # "false" in quotes would count as true.
        if isinstance(default, bool) and hparams[name] not in (True, False, *QUOTED_TRUE):
            yield f"The hyper-parameter {name} must be true or false, without quotes, not {hparams[name]!r}."
        if type(default) in (int, float) and isinstance(hparams[name], str):
            yield f"The hyper-parameter {name} must be a number, without quotes, not {hparams[name]!r}."
    yield from pairing_problems(catalogue, job, catalogue.our_hparams(hparams, job.algorithm))


def quoted_switches(given: Mapping[str, Any]) -> list[str]:
    return [
        f'{name} is the text "{value}", which counts as true. Write it without quotes: "False" would count as true too.'
        for name, value in given.items()
        if value in QUOTED_TRUE
    ]


def unknown_hparams(catalogue: Catalogue, given: Mapping[str, Any], pairs: list[tuple[str, str]]) -> list[str]:
    """Messages for the names in `given` that none of the (algorithm, dataset) pairs has."""
    given = {**given, **searched_grid(given)}
    known = [*KEYS, "image_size", GRID_SEARCH, GRID_POINT]
    known += [hparam.name for hparam in [*every_hparam(), *optimization.HPARAMS, DOMAINS_PER_STEP]]
    # An older DomainBed lacks these switches, and always behaves as these values ask.
    known += [name for name, old in (("freeze_bn", True), ("resnet50_augmix", False)) if given.get(name) is old]
    known += ["freeze_bn"] if chosen_backbone(given) else []
    if all(name in known for name in given):
        return []
    for algorithm, dataset in pairs:
        known += catalogue.registry_hparams(algorithm, dataset, None)
    return [unknown("hyper-parameter", name, known) for name in given if name not in known]
