"""Whether runs can share a landscape, and what to call each."""

from collections.abc import Iterator
from typing import Any

from domainbed_sharp.data.fingerprints import data_print
from domainbed_sharp.errors import refuse
from domainbed_sharp.records.job import changes, parse_hparams
from domainbed_sharp.trained.landscape.surface import weights_of
from domainbed_sharp.trained.run import TrainedRun


def check_alike(runs: list[TrainedRun], same_examples: bool) -> None:
    """With `same_examples` the first run's examples will serve all, so their seeds must have dealt the same ones."""
    first = runs[0]
    for other in runs[1:]:
        found = [
            each.replace(" was ", " is ", 1).replace(" and is now ", " and ")
            for each in changes(*map(_facts, (first, other)))
        ]
        heading = f"{first.folder.path} and {other.folder.path} cannot share a landscape"
        refuse(
            (f"{each}." for each in found or _other_network(first, other) or _other_data(first, other, same_examples)),
            heading,
        )


def _facts(run: TrainedRun) -> dict[str, Any]:
    data = {"the dataset": run.args["dataset"], "test_envs": sorted(run.args["test_envs"])}
    shape = {"the input's shape": run.input_shape, "the number of classes": run.n_classes}
    backbone = run.hparams.get("backbone") or ("mlp" if run.catalogue.name == "standalone" else None)
    return data | shape | {"backbone": backbone, "frozen_features": run.hparams.get("frozen_features")}


def _other_network(first: TrainedRun, other: TrainedRun) -> list[str]:
    one, two = ([(name, tuple(t.shape)) for name, t in weights_of(run).items()] for run in (first, other))
    for (name, shape), (_, theirs) in zip(one, two, strict=False):
        if shape != theirs:
            return [f"their networks differ, since {name} has the shapes {shape} and {theirs}"]
    return [f"their networks differ, with {len(one)} and {len(two)} tensors"] * (len(one) != len(two))


def _other_data(first: TrainedRun, other: TrainedRun, same_examples: bool) -> Iterator[str]:
    one, two = (run.description.data or data_print(run.dataset) for run in (first, other))
    if (one.sizes, one.files, first.classes) != (two.sizes, two.files, other.classes):
        yield f"their data differs, in {first.args['data_dir']} and in {other.args['data_dir']}"
    elif same_examples and one != two:
        yield "their data differs, since each --seed dealt other examples. Train them with --shared_start random"


def run_names(runs: list[TrainedRun]) -> list[str]:
    """Their algorithms, with what tells those apart that have the same one."""
    names = []
    for run in runs:
        peers = [each for each in runs if each.name == run.name]
        typed = [parse_hparams(each.args["hparams"]) for each in peers]
        settings = [
            own | {k: each.args[k] for k in ("trial_seed", "hparams_seed")}
            for own, each in zip(typed, peers, strict=True)
        ]
        mine = settings[peers.index(run)]
        telling = [f"{k}={v}" for k, v in mine.items() if any(each.get(k) != v for each in settings)]
        if settings.count(mine) > 1:
            telling.append(run.folder.path.resolve().name[:12])
        names.append(run.name + f" [{', '.join(telling)}]" * bool(telling))
    return [name + f" ({index + 1})" * (names.count(name) > 1) for index, name in enumerate(names)]
