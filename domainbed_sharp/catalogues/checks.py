"""Everything that can be found wrong with a job before it starts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from domainbed_sharp.algorithms.hparams import HParam
from domainbed_sharp.algorithms.recipe import every_hparam
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.catalogues.catalogue import Catalogue
from domainbed_sharp.data.backbones import backbone_problems, chosen_backbone
from domainbed_sharp.errors import UserError, unknown
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.records.job import Job, argument_problems
from domainbed_sharp.records.settings import HookSettings

TASKS = ("domain_generalization", "domain_adaptation")
IMAGE_SIZE = HParam("image_size", 224, low=8, high=1024)
COMMON = (HParam("batch_size", 1, low=1), HParam("lr", 0.0), HParam("weight_decay", 0.0), IMAGE_SIZE)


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


def job_problems(catalogue: Catalogue, job: Job, need_data: bool = True) -> list[str]:
    args = job.args
    names = name_problems(catalogue, args["dataset"], args["algorithm"])
    found = [*names, *argument_problems(args), *settings_problems(job.settings), *job.execution.problems()]
    if (job.execution.loop or catalogue.default_loop(job)) == "native":
        found += _native_problems(job)
    else:
        native_only = {"save_minutes": job.save_minutes, "eval_samples": job.execution.eval_samples}
        found += [
            f"--{name} needs the native loop, and this run would use your train.py. Add --loop native."
            for name, value in native_only.items()
            if value is not None
        ]
    if args["dataset"] in catalogue.datasets:
        found += caught(lambda: _check_test_envs(catalogue, args))
        found += caught(lambda: catalogue.check_data(args["dataset"], args["data_dir"])) if need_data else []
    if not names and not caught(lambda: catalogue.hparams(args)):
        found += _hparam_problems(catalogue, args, catalogue.hparams(args))
    return found


def _native_problems(job: Job) -> Iterator[str]:
    if job.fork_flags:
        yield (
            f"The native loop has no flag {job.fork_flags[0]}. See `dbsharp train --help`; a fork's own flags "
            "need --loop script."
        )
    if job.args["task"] not in TASKS:
        yield unknown("task", job.args["task"], TASKS)


def _check_test_envs(catalogue: Catalogue, args: Mapping[str, Any]) -> None:
    names = catalogue.environment_names(args["dataset"], args["data_dir"])
    listed = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
    for env in args["test_envs"] if names else ():
        if not 0 <= env < len(names):
            raise UserError(f"{args['dataset']} has no test environment {env}. Choose from {listed}.")
    if names and len(set(args["test_envs"])) == len(names):
        raise UserError(f"--test_envs holds out all of {args['dataset']}. Leave one environment to train on.")


def _hparam_problems(catalogue: Catalogue, args: Mapping[str, Any], hparams: dict[str, Any]) -> Iterator[str]:
    recipe = catalogue.recipe(args["algorithm"])
    for hparam in (*COMMON, *recipe.search_space()):
        if hparam.name in hparams and (problem := hparam.problem(hparams[hparam.name])):
            yield problem
    for name, default in catalogue.registry_hparams(args["algorithm"], args["dataset"], None).items():
        # "false" in quotes would count as true.
        if isinstance(default, bool) and hparams[name] not in (True, False):
            yield f"The hyper-parameter {name} must be true or false, without quotes, not {hparams[name]!r}."
    yield from backbone_problems(hparams)
    backbone = chosen_backbone(hparams)
    if catalogue.name == "standalone" and backbone is None:
        if args["dataset"] == "Folders":
            yield """Folders needs a backbone on this engine: --hparams '{"backbone": "timm:resnet18"}'."""
        backbone = "mlp"
    if recipe.base == "ConvRSC" and backbone == "mlp":
        yield 'ConvRSC masks convolutional maps, and the MLP has no convolutions. Use the backbone "cnn".'


def unknown_hparams(catalogue: Catalogue, given: Mapping[str, Any], pairs: list[tuple[str, str]]) -> list[str]:
    """Messages for the names in `given` that none of the (algorithm, dataset) pairs has."""
    known = ["backbone", "frozen_features", "image_size", *(hparam.name for hparam in every_hparam())]
    # An older DomainBed lacks these switches, and always behaves as these values ask.
    known += [name for name, old in (("freeze_bn", True), ("resnet50_augmix", False)) if given.get(name) is old]
    known += ["freeze_bn"] if chosen_backbone(given) else []
    if all(name in known for name in given):
        return []
    for algorithm, dataset in pairs:
        known += catalogue.registry_hparams(algorithm, dataset, None)
    return [unknown("hyper-parameter", name, known) for name in given if name not in known]
