"""`measure`: any registered measure, for any PyTorch classifier."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_sharp.errors import UserError, refuse, unknown
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.measures.calibration import CALIBRATED, calibrated, fitted_temperature
from domainbed_sharp.measures.classifiers import Classifier
from domainbed_sharp.measures.head import NoHead
from domainbed_sharp.measures.measure import (
    Batches,
    Predictor,
    columns_of,
    matching_parameters,
    measuring,
    used_parameters,
)
from domainbed_sharp.measures.readout import FREE_MEASURES, Readout
from domainbed_sharp.measures.sharpness import head_passes, sharpness

_OF_THE_HEAD = ("relative_flatness", "kappa")


def measure(
    model: Any, batches: Iterable[Any], names: Sequence[str], *, params: Sequence[str] = (), seed: int = 0
) -> dict[str, float]:
    """Each of the measures `names` over `batches`, with NAME_stderr where it has one. See docs/reference/python.md.

    >>> found = measure(torch.nn.Linear(4, 3), [(torch.zeros(5, 4), torch.zeros(5).long())], ["kappa", "loss"])
    >>> sorted(found), found["kappa"]
    (['kappa', 'loss'], 0.0)
    """
    names, known = [names] if isinstance(names, str) else list(names), [*FREE_MEASURES, *CALIBRATED, *MEASURES]
    refuse((unknown("measure", name, known) for name in names if name not in known), "Cannot measure")
    given, classifier = list(batches), Classifier(model)
    found: dict[str, Any] = {}
    if not given or set(names) & set(_OF_THE_HEAD):
        found |= vars(sharpness(model, given))
    if not (others := [name for name in names if name not in _OF_THE_HEAD]):
        return {name: found[name] for name in names}
    predictor, examples = Predictor(classifier), [(x, _classes(y)) for x, y in classifier.examples(given)]
    with measuring(classifier):
        free = _free_measures(predictor, examples)
        found |= {name: free[name] for name in others if name in FREE_MEASURES}
        if set(names) & set(CALIBRATED):
            found |= _calibrated(model, given, torch.cat([y for _, y in examples]).cpu())
        if costly := [name for name in others if name in MEASURES]:
            patterns = (params,) if isinstance(params, str) else tuple(params)
            used = used_parameters(predictor, matching_parameters(classifier.model, patterns), examples[0][0])
            for name in costly:
                found |= columns_of(name, MEASURES[name](), predictor, used, examples, seed)
    return {key: value for key, value in found.items() if key in names or key.removesuffix("_stderr") in names}


def _calibrated(model: Any, batches: list[Any], labels: Tensor) -> dict[str, float]:
    parts = [
        (each.weight, each.features.double().norm(dim=1, keepdim=True), each.logits.double())
        for each in head_passes(model, batches)
    ]
    norms, logits = (torch.cat([part[index] for part in parts]).numpy() for index in (1, 2))
    return calibrated(parts[0][0], norms, logits, fitted_temperature(logits, labels.numpy()))


def _classes(y: Any) -> Tensor:
    if y is None:
        raise UserError("Only relative_flatness and kappa need no labels. Give batches of (x, y), or with `labels`.")
    y = torch.as_tensor(y)
    if y.ndim > 1 and y.shape[1] > 1:
        if not ((y == 0) | (y == 1)).all() or (y.sum(1) != 1).any():
            raise UserError("These measures need one class for each example, and the labels are mixtures.")
        return y.argmax(1)
    return y.flatten().long()


@torch.no_grad()
def _free_measures(predictor: Predictor, examples: Batches) -> dict[str, Any]:
    readout = Readout(sum(len(y) for _, y in examples))
    for x, y in examples:
        readout.add_scores(predictor(x), NoHead(), x, y, np.arange(len(y)))
    readout.close()
    if readout.reason:
        raise UserError(readout.reason)
    return readout.measures()
