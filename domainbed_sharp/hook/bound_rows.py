"""Every bound by name: which of a checkpoint's evidence it is given, and its rows of bounds.jsonl."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from domainbed_sharp import bounds
from domainbed_sharp.algorithms.composite import predictor_of
from domainbed_sharp.bounds import (
    Bound,
    certificates,
    confidence,
    critic,
    divergence,
    gibbs,
    muting,
    robustness,
)
from domainbed_sharp.hook.evidence import Evidence
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.measures.losses import LOSSES
from domainbed_sharp.measures.readout import Readout
from domainbed_sharp.records.files import Row

Compute = Callable[[Evidence, int, str], Bound]


@dataclass(frozen=True)
class Entry:
    compute: Compute  # of the evidence, an environment and a loss
    kind: Bound
    losses: tuple[str, ...]
    uses_holdout: bool


BOUNDS: dict[str, Entry] = {}


def _bound(kind: Bound, losses: tuple[str, ...] = ("zero_one",), uses_holdout: bool = False) -> Callable:
    def register(compute: Compute) -> Compute:
        BOUNDS[compute.__name__] = Entry(compute, kind, losses, uses_holdout)
        return compute

    return register


@_bound(certificates.BINOMIAL, LOSSES)
def binomial(e: Evidence, env: int, loss: str) -> Bound:
    """Confidence limit of the loss on the target, and on each source's out-split."""
    if env in e.targets:
        return bounds.binomial(e.tally([env], "in", loss), delta=e.delta)
    return bounds.binomial(e.tally([env], "out", loss), delta=e.delta, candidates=e.candidates)


@_bound(certificates.ROBUST_TIGHT, LOSSES)
def robust_tight(e: Evidence, env: int, loss: str) -> Bound:
    """The robust bound on levels of the loss, where ε is exact."""
    return bounds.robust_tight(e.tally(e.sources, "in", loss), e.tally([env], "in", loss), delta=e.delta)


@_bound(robustness.ROBUST, LOSSES)
def robust(e: Evidence, env: int, loss: str) -> Bound:
    """Zou et al., Theorem 3.1."""
    losses = e.losses(e.train, loss), e.losses(e.target(env), loss)
    return bounds.robust(*losses, *e.cells(env), n_cells=e.n_cells, max_loss=e.ceiling(loss), delta=e.delta)


@_bound(robustness.ROBUST_SHARPNESS, LOSSES)
def robust_sharpness(e: Evidence, env: int, loss: str) -> Bound:
    """Theorem 3.1 with ε from sharpness (Theorem 3.4)."""
    losses, cells = e.losses(e.train, loss), e.cells(env)
    return robustness.with_sharpness(e.sharpness_terms, losses, cells, e.n_cells, e.ceiling(loss), e.delta)


@_bound(certificates.WORST_SOURCE, LOSSES, uses_holdout=True)
def worst_source(e: Evidence, env: int, loss: str) -> Bound:
    """The worst source environment's confidence limit."""
    tallies = [e.tally([source], "out", loss) for source in e.sources]
    return bounds.worst_source(tallies, delta=e.delta, candidates=e.candidates)


@_bound(critic.DISAGREEMENT, uses_holdout=True)
def disagreement(e: Evidence, env: int, loss: str) -> Bound:
    """Source error plus what a critic can dispute on the target (Rosenfeld and Garg)."""
    arrays = e.train.logits, e.holdout.logits, e.holdout.labels, e.target(env).logits
    return bounds.disagreement(*arrays, delta=e.delta, candidates=e.candidates)


@_bound(confidence.ATC, uses_holdout=True)
def atc(e: Evidence, env: int, loss: str) -> Bound:
    """Target error estimated from confidence (Garg et al.)."""
    return bounds.atc(e.holdout.logits, e.holdout.labels, e.target(env).logits)


@_bound(divergence.ZHAO)
def zhao(e: Evidence, env: int, loss: str) -> Bound:
    """The uniform bound of Zhao et al. (Proposition C.6)."""
    arrays = e.losses(e.train, loss), e.train.features, e.target(env).features
    return bounds.zhao(*arrays, pseudo_dimension=sum(part.size for part in e.head), delta=e.delta)


@_bound(gibbs.PAC_BAYES)
def pac_bayes(e: Evidence, env: int, loss: str) -> Bound:
    """Germain et al., for a Gaussian posterior on the head."""
    return bounds.pac_bayes(e.train.features, e.train.labels, e.target(env).features, *e.head, delta=e.delta)


@_bound(muting.RSC)
def rsc(e: Evidence, env: int, loss: str) -> Bound:
    """Huang et al., Corollary 1."""
    return bounds.rsc(e.train.features, e.train.labels, *e.head, n_parameters=e.n_parameters, delta=e.delta)


def bound_rows(run: Run, readouts: dict[Key, Readout], step: int, n_checkpoints: int) -> Iterator[Row]:
    # Shared at every step, since a selection rule may land on any checkpoint, the last included.
    averages = run.recipe.candidates(run.hparams, run.n_steps)
    n_parameters = sum(p.numel() for p in predictor_of(run.algorithm).parameters())
    evidence = Evidence(run, readouts, n_checkpoints * (averages or 1), n_parameters)
    for name in dict.fromkeys(BOUNDS if run.settings.bounds is None else run.settings.bounds):
        entry = BOUNDS[name]
        for env in run.targets + (run.source_envs if name == "binomial" else []):
            own = readouts[env, "in" if env in run.targets else "out"]
            reads = _reads(run, name, env)
            needed = [readout for (e, _), readout in readouts.items() if e in run.source_envs]
            reason = next(filter(None, (r.reason for r in needed + [own] * (reads != "source"))), None)
            for loss in entry.losses:
                bound = entry.kind.missing(reason) if reason else entry.compute(evidence, env, loss)
                if averages is None and (entry.uses_holdout or env not in run.targets):
                    bound = bound.assuming("The averager did not overfit the source out-splits.")
                if run.batch_dependent:
                    bound = bound.assuming("Losses are independent, though predictions depend on the batch.")
                observed = None if own.reason else own.tallies[loss].mean
                where = {"step": step, "env": env, "bound": name, "loss": loss}
                yield where | _fields(replace(bound, reads=reads), observed, run.settings.delta)


def _reads(run: Run, name: str, env: int) -> str:
    if env not in run.targets:
        return "source"
    if name == "robust_sharpness" and run.settings.partition_labels:
        return "target_labels"
    return BOUNDS[name].kind.reads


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
