"""A checkpoint's rows of bounds.jsonl."""

from collections.abc import Iterator
from dataclasses import replace

from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.bounds import Bound
from domainbed_sharp.bounds.definition import Definition, Needs
from domainbed_sharp.bounds.evidence import Evidence
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.errors import noted_failure
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.measures.readout import Readout
from domainbed_sharp.records.files import Row


def bound_rows(
    run: Run, readouts: dict[Key, Readout], step: int, n_checkpoints: int, failures: list[str]
) -> Iterator[Row]:
    # Shared at every step, since a selection rule may land on any checkpoint, the last included.
    averages, settings = run.recipe.candidates(run.hparams, run.n_steps), run.settings
    n_parameters = sum(p.numel() for p in predictor_of(run.algorithm).parameters())
    evidence = Evidence(readouts, run.source_envs, run.targets, settings, n_checkpoints * (averages or 1), n_parameters)
    sources = [readout for (env, _), readout in readouts.items() if env in run.source_envs]
    for name in dict.fromkeys(BOUNDS if settings.bounds is None else settings.bounds):
        definition = BOUNDS[name]
        partitioned = Needs.CELLS in definition.needs
        needs_head = Needs.HEAD in definition.needs or (partitioned and settings.partition == "kmeans")
        for env in run.targets + run.source_envs * definition.on_sources:
            own = readouts[env, "in" if env in run.targets else "out"]
            reads = _reads(run, definition, env)
            needed = sources + [own] * (reads != "source")
            reason = next(filter(None, (r.reason or (r.headless if needs_head else None) for r in needed)), None)
            for loss in definition.losses:
                try:
                    bound = definition.kind.missing(reason) if reason else definition.compute(evidence, env, loss)
                except Exception as error:
                    bound = definition.kind.missing(noted_failure(name, error, failures))
                if averages is None and (Needs.HOLDOUT in definition.needs or env not in run.targets):
                    bound = bound.assuming("The averager did not overfit the source out-splits.")
                if run.batch_dependent:
                    bound = bound.assuming("Losses are independent, though predictions depend on the batch.")
                observed = None if own.reason else own.tallies[loss].mean
                where = {"step": step, "env": env, "bound": name, "loss": loss}
                used = {"settings": settings.of_partition() if partitioned else {}}
                yield where | _fields(replace(bound, reads=reads), observed, settings.delta) | used


def _reads(run: Run, definition: Definition, env: int) -> str:
    if env not in run.targets:
        return "source"
    if Needs.CELLS in definition.needs and run.settings.partition_labels:
        return "target_labels"
    return definition.kind.reads


def _fields(bound: Bound, observed: float | None, delta: float) -> Row:
    optional = {"assumes": bound.assumes, "reason": bound.reason}
    return {
        "value": bound.value,
        "observed": observed,
        "terms": bound.terms,
        "delta": delta,
        "status": bound.status,
        "reads": bound.reads,
        "vacuous": bound.vacuous,
    } | {name: text for name, text in optional.items() if text}
