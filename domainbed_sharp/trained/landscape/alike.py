"""Whether runs can share a landscape, and what to call each."""

from dataclasses import replace

from domainbed_sharp.errors import refuse
from domainbed_sharp.results.grouping.comparability import CLASSES, DEALT, FILES, Facts, differences, of_data, stated
from domainbed_sharp.store.description import Description
from domainbed_sharp.store.warnings import listed
from domainbed_sharp.trained.landscape.surface import weights_of
from domainbed_sharp.trained.run import TrainedRun


def check_alike(runs: list[TrainedRun], same_examples: bool) -> None:
    """With `same_examples` the first run's examples will serve all, so their seeds must have dealt the same ones."""
    heading = f"{listed((str(run.folder.path) for run in runs), ' and ')} cannot share a landscape"
    refuse((f"they differ in {each}." for each in differences(map(_task, runs))), heading)
    refuse((f"their networks differ in {each}." for each in differences(map(_network, runs))[:1]), heading)
    data = differences(of_data(_with_data(run)) for run in runs)
    if any(each.name == DEALT for each in data) and not any(each.name in (FILES, CLASSES) for each in data):
        cause = "their data differs, since each --seed dealt other examples. Train them with --shared_start random."
        refuse([cause] if same_examples else [], heading)
    elif data:
        refuse([f"their data differs in {listed(each.name for each in data)}."], heading)


def _task(run: TrainedRun) -> Facts:
    data = {"the dataset": run.config.dataset, "test_envs": sorted(run.config.held_out)}
    shape = {"the input's shape": run.input_shape, "the number of classes": run.n_classes}
    backbone = run.hparams.get("backbone") or ("mlp" if run.catalogue.name == "standalone" else None)
    return stated(data | shape | {"backbone": backbone, "frozen_features": run.hparams.get("frozen_features")})


def _network(run: TrainedRun) -> Facts:
    shapes = [list(weight.read().shape) for weight in weights_of(run).values()]
    return stated(
        {"the number of tensors": len(shapes)} | {f"the shape of tensor {n}": s for n, s in enumerate(shapes)}
    )


def _with_data(run: TrainedRun) -> Description:
    """Plain DomainBed records nothing of its data."""
    return run.description if run.description.data else replace(run.description, **run.data_fields())


def run_names(runs: list[TrainedRun]) -> list[str]:
    """The runs' algorithms, with what tells apart the runs that have the same one."""
    names = []
    for run in runs:
        peers = [each for each in runs if each.name == run.name]
        typed = [each.config.typed for each in peers]
        settings = [
            own | {"trial_seed": each.config.trial_seed, "hparams_seed": each.config.hparams_seed}
            for own, each in zip(typed, peers, strict=True)
        ]
        mine = settings[peers.index(run)]
        telling = [f"{k}={v}" for k, v in mine.items() if any(each.get(k) != v for each in settings)]
        if settings.count(mine) > 1:
            telling.append(run.folder.path.resolve().name[:12])
        names.append(run.name + f" [{', '.join(telling)}]" * bool(telling))
    return [name + f" ({index + 1})" * (names.count(name) > 1) for index, name in enumerate(names)]
