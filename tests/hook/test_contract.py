"""Every registered measure and bound, on DomainBed's algorithms and backbones, in both loops and precisions.

A cross-section runs by default. `pytest -m whole` runs the whole product.
"""

import json
from fnmatch import fnmatch
from itertools import product

import pytest
import timm
import torch
import torchvision
from scipy.stats import beta
from support import few_photographs, rows, skip_what_the_checkout_cannot_run
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from domainbed_sharp import open_run
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.measures.readout import FREE_MEASURES
from domainbed_sharp.results.reading.domainbed_names import _ALGORITHMS

BACKBONES = {
    "mlp": ("Debug28", {"backbone": "mlp"}),
    "cnn": ("Debug28", {}),
    # At 16 pixels its last stage would meet torch's wrong bf16 gradient on a CPU; see docs/reference/speed.md.
    "resnet": ("PACS", {"resnet18": True, "resnet50_augmix": False, "image_size": 32}),
    "transformer": ("PACS", {"backbone": "timm:test_vit", "image_size": 32}),
}
# DomainBed's own code for these three does not run on a CPU with today's torch.
ALGORITHMS = [name for name in _ALGORITHMS.split() if name not in ("TRM", "RDM", "Fishr")] + ["CORAL+SAM+SWAD", "FAM"]
CROSS_SECTION = [
    ("ERM", "cnn", "script", "fp32"),
    ("CORAL+SAM+SWAD", "transformer", "native", "bf16"),
    ("ERM", "resnet", "native", "fp32"),
    ("DANN", "mlp", "script", "bf16"),
    ("MTL", "mlp", "native", "fp32"),
    ("Fish", "transformer", "script", "fp32"),
]
CASES = [
    pytest.param(*case, marks=() if case in CROSS_SECTION else pytest.mark.whole)
    for case in product(ALGORITHMS, BACKBONES, ["script", "native"], ["fp32", "bf16"])
]


@pytest.fixture
def rough(monkeypatch, algorithm):
    """No download, and few iterations: other tests check the values."""
    for owner, name in ((torchvision.models, "resnet18"), (timm, "create_model")):
        build = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, build=build, pretrained=None, **named: build(*args, **named))
    if algorithm == "IGA":  # it differentiates twice, so DomainBed too trains it only with TIMM_FUSED_ATTN=0
        monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 0)
    for measure, (name, value) in product(MEASURES.values(), {"probes": 2, "pairs": 2, "steps": 1}.items()):
        monkeypatch.setattr(measure, name, value, raising=False)
    import scipy.sparse.linalg as linalg

    eigsh = linalg.eigsh
    monkeypatch.setattr(linalg, "eigsh", lambda *args, **named: eigsh(*args, **named | {"tol": 100, "ncv": 3}))


@pytest.mark.parametrize(("algorithm", "backbone", "loop", "precision"), CASES)
@skip_what_the_checkout_cannot_run()
def test_everything_has_its_value(host, test_data, rough, dbsharp, tmp_path, algorithm, backbone, loop, precision):
    if algorithm.split("+")[0] not in [*host.bases, "FAM"]:
        pytest.skip(f"{algorithm} is not in this checkout")
    few_photographs(test_data, tmp_path)
    dataset, hparams = BACKBONES[backbone]
    flags = ["--dataset", dataset, "--data_dir", tmp_path, "--algorithm", algorithm, "--steps", 1, "--fast"]
    flags += ["--hparams", json.dumps(hparams | {"batch_size": 2, "average_bn_batches": 1, "n_meta_test": 1})]
    flags += ["--loop", loop, "--precision", precision, "--measures", *MEASURES, "--measure_samples", 2]
    if backbone == "resnet":
        # Its first layer is behind all the others, and vectors of all its weights would take most of the time.
        flags += ["--measure_params", "*network.conv1.weight"]
    dbsharp("train", *flags, "--output_dir", tmp_path / "run")
    for row in rows(tmp_path / "run/sharpness.jsonl"):
        names = [*FREE_MEASURES, *(MEASURES if row["split"] == "in" else ())]
        assert all(isinstance(row[name], float) for name in names), row
    values = {
        (row["bound"], row["loss"]): row["value"] for row in rows(tmp_path / "run/bounds.jsonl") if not row["env"]
    }
    assert values.keys() == {(name, loss) for name in BOUNDS for loss in BOUNDS[name].losses}
    assert None not in values.values()

    opened = open_run(tmp_path / "run")
    x, y = next(iter(DataLoader(opened.splits[0, "in"], 64)))
    row = next(row for row in rows(tmp_path / "run/sharpness.jsonl") if (row["env"], row["split"]) == (0, "in"))
    if torch.equal(opened.predict(x), opened.predict(x)):  # MTL predicts at random
        expected = by_definition(opened.model, x, y, "*network.conv1.weight" if backbone == "resnet" else "*")
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=2e-2, abs=1e-5)
    wrong = round(len(y) * (1 - rows(tmp_path / "run/results.jsonl")[0]["env0_in_acc"]))
    assert values["binomial", "zero_one"] == pytest.approx(
        beta.isf(0.05, wrong + 1, len(y) - wrong) if wrong < len(y) else 1
    )


def by_definition(model, x, y, pattern):
    """The target's measures by plain autograd, and `adaptive_worst` as its one step on two examples gives it."""
    seen = []
    hooks = [
        m.register_forward_hook(lambda *call: seen.append(call)) for m in model.modules() if isinstance(m, nn.Linear)
    ]
    logits = model.predict(x).detach().double()
    for hook in hooks:
        hook.remove()
    head, (features,), _ = seen[-1]
    weight, p = head.weight.detach().double(), logits.softmax(1)
    traces = torch.stack(
        [f.square().sum() * (q.diag() - q.outer(q)) for f, q in zip(features.detach(), p, strict=True)]
    ).mean(0)
    others = logits.scatter(1, y[:, None], -torch.inf).amax(1)
    found = {
        "relative_flatness": (weight @ weight.T * traces).sum().item(),
        "kappa": (weight.square().sum() * traces.trace()).item(),
        "loss": F.cross_entropy(logits, y).item(),
        "entropy": torch.special.entr(p).sum(1).mean().item(),
        "margin": (logits[range(len(y)), y] - others).mean().item(),
        "top_class_share": logits.argmax(1).bincount().max().item() / len(y),
    }
    before = F.cross_entropy(model.predict(x[:2]).double(), y[:2])
    before.backward()
    with torch.no_grad():
        for w in {w for name, w in model.named_parameters(remove_duplicate=False) if fnmatch(name, pattern)}:
            w += 0 if w.grad is None else 0.002 * w.abs() * w.grad.sign()
        return found | {
            "adaptive_worst": max(0, (F.cross_entropy(model.predict(x[:2]).double(), y[:2]) - before).item())
        }
