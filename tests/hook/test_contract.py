"""Every registered measure and bound, on DomainBed's algorithms and backbones, in both loops and precisions.

A cross-section with every algorithm, measure and backbone runs by default. `pytest -m whole` runs the whole product.
"""

import json
from fnmatch import fnmatch
from itertools import cycle, product

import pytest
import timm
import torch
import torchvision
from scipy.sparse.linalg import LinearOperator, eigsh
from scipy.stats import beta
from support import few_photographs, rows, skip_what_the_checkout_cannot_run
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from domainbed_sharp import open_run
from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.results.reading.domainbed_names import _ALGORITHMS
from domainbed_sharp.state.isolation import forked_generators

BACKBONES = {
    "mlp": ("Debug28", {"backbone": "mlp"}),
    "cnn": ("Debug28", {}),
    # At 16 pixels its last stage would meet torch's wrong bf16 gradient on a CPU; see docs/reference/speed.md.
    "resnet": ("PACS", {"resnet18": True, "resnet50_augmix": False, "image_size": 32}),
    "transformer": ("PACS", {"backbone": "timm:test_vit", "image_size": 32}),
}
# DomainBed's own code for these three does not run on a CPU with today's torch.
ALGORITHMS = [name for name in _ALGORITHMS.split() if name not in ("TRM", "RDM", "Fishr")] + ["CORAL+SAM+SWAD", "FAM"]
REQUESTED = [name for name, cls in MEASURES.items() if cls.when == "request"]
WITH_EVERY_BOUND = [
    ("ERM", "cnn", "script", "fp32", "adaptive_average"),
    ("CORAL+SAM+SWAD", "transformer", "native", "bf16", "hessian_trace"),
    ("ERM", "resnet", "native", "fp32", "normalised_worst"),
    ("DANN", "mlp", "script", "bf16", "hessian_top_eigenvalue"),
    ("MTL", "mlp", "native", "fp32", "adaptive_worst"),
    ("Fish", "transformer", "script", "fp32", "normalised_average"),
]
OTHERS = [name for name in ALGORITHMS if name not in [case[0] for case in WITH_EVERY_BOUND]]
CROSS_SECTION = WITH_EVERY_BOUND + [
    (name, "mlp", loop, "fp32", "adaptive_worst") for name, loop in zip(OTHERS, cycle(["script", "native"]))
]
CASES = CROSS_SECTION + [
    pytest.param(*case, measure, marks=pytest.mark.whole)
    for case, measure in zip(
        product(ALGORITHMS, BACKBONES, ["script", "native"], ["fp32", "bf16"]), cycle([*REQUESTED, "hessian_trace"])
    )
]


def test_the_cross_section_leaves_nothing_out():
    algorithms, backbones, _, _, measures = map(set, zip(*CROSS_SECTION, strict=True))
    assert (algorithms, backbones, measures) == ({*ALGORITHMS}, {*BACKBONES}, {*REQUESTED})


@pytest.fixture
def rough(monkeypatch, algorithm, backbone):
    """No download, and few iterations: other tests check the values."""
    for owner, name in ((torchvision.models, "resnet18"), (timm, "create_model")):
        build = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, build=build, pretrained=None, **named: build(*args, **named))
    if algorithm == "IGA":  # it differentiates twice, so DomainBed too trains it only with TIMM_FUSED_ATTN=0
        monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 0)
    if algorithm == "ARM" and BACKBONES[backbone][0] == "PACS":
        # A split is one batch, and four draws of it are too skewed to give their standard error.
        monkeypatch.setattr("domainbed_sharp.measures.traces.ROUND", 16)
    for measure, (name, value) in product(MEASURES.values(), {"probes": 2, "pairs": 2, "steps": 1}.items()):
        monkeypatch.setattr(measure, name, value, raising=False)


@pytest.mark.parametrize(("algorithm", "backbone", "loop", "precision", "measure"), CASES)
@skip_what_the_checkout_cannot_run()
def test_everything_has_its_value(
    host, test_data, rough, dbsharp, tmp_path, algorithm, backbone, loop, precision, measure
):
    if algorithm.split("+")[0] not in [*host.bases, "FAM"]:
        pytest.skip(f"{algorithm} is not in this checkout")
    few_photographs(test_data, tmp_path)
    dataset, hparams = BACKBONES[backbone]
    bounds = ["binomial"] if backbone == "mlp" and algorithm in OTHERS else list(BOUNDS)
    # A ResNet's first layer is behind all the others, and vectors of all its weights would take most of the time.
    pattern = "*network.conv1.weight" if backbone == "resnet" else "*"
    flags = ["--dataset", dataset, "--data_dir", tmp_path, "--algorithm", algorithm, "--steps", 1, "--fast"]
    flags += ["--hparams", json.dumps(hparams | {"batch_size": 2, "average_bn_batches": 1, "n_meta_test": 1})]
    flags += ["--loop", loop, "--precision", precision, "--measures", measure, "--measure_samples", 2]
    dbsharp("train", *flags, "--measure_params", pattern, "--bounds", *bounds, "--output_dir", tmp_path / "run")
    values = {
        (row["bound"], row["loss"]): row["value"] for row in rows(tmp_path / "run/bounds.jsonl") if not row["env"]
    }
    assert values.keys() == {(name, loss) for name in bounds for loss in BOUNDS[name].losses}
    assert None not in values.values()

    opened = open_run(tmp_path / "run", augment=False)
    found = {(row["env"], row["split"]): row for row in rows(tmp_path / "run/sharpness.jsonl")}
    for key in (1, "out"), (0, "in"):
        x, y = next(iter(DataLoader(opened.splits[key], 64)))
        for name, value in exact_traces(opened.model, x, together=algorithm == "ARM").items():
            assert found[key][name] == pytest.approx(value, abs=0.1 * value + 5 * found[key][f"{name}_stderr"])
    if algorithm != "MTL":  # which predicts at random
        expected = read_off(opened.model, x, y) | {measure: by_definition(measure, opened.model, x[:2], y[:2], pattern)}
        assert {name: found[0, "in"][name] for name in expected} == pytest.approx(expected, rel=2e-2, abs=1e-5)
    wrong = round(len(y) * (1 - rows(tmp_path / "run/results.jsonl")[0]["env0_in_acc"]))
    assert values["binomial", "zero_one"] == pytest.approx(
        beta.isf(0.05, wrong + 1, len(y) - wrong) if wrong < len(y) else 1
    )


def exact_traces(model, x, together):
    """From each example's gradient of each class's log-probability, which is the Fisher matrix's definition."""
    weights, found = list(model.parameters()), torch.zeros(2)
    for log_p in (
        model.predict(x).log_softmax(1) if together else (model.predict(each[None])[0].log_softmax(0) for each in x)
    ):
        # With two classes the two gradients are multiples of one.
        grads = torch.autograd.grad(log_p[0] - log_p[1], weights, retain_graph=True, materialize_grads=True)
        squares = [[g.square().sum(), (g * w.detach()).square().sum()] for g, w in zip(grads, weights, strict=True)]
        found += log_p.detach().sum().exp() * torch.tensor(squares).sum(0) / len(x)
    return dict(zip(("fisher_trace", "adaptive_trace"), found.tolist(), strict=True))


def read_off(model, x, y):
    """The measures that need only the logits and the head."""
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
    return {
        "relative_flatness": (weight @ weight.T * traces).sum().item(),
        "kappa": (weight.square().sum() * traces.trace()).item(),
        "loss": F.cross_entropy(logits, y).item(),
        "entropy": torch.special.entr(p).sum(1).mean().item(),
        "margin": (logits[range(len(y)), y] - others).mean().item(),
        "top_class_share": logits.argmax(1).bincount().max().item() / len(y),
    }


def flat(parts):
    return torch.cat([part.flatten() for part in parts])


@sdpa_kernel(SDPBackend.MATH)
@forked_generators(0)
def by_definition(measure, model, x, y, pattern):
    """A requested measure by plain autograd, from the random vectors and the few steps that `rough` leaves it."""
    first = model.predict(x).detach().double()

    def loss():
        z = model.predict(x).double()
        spread = (first.var(1, correction=0).mean() if z.shape[1] == 2 else z.var(1, correction=0)[:, None]).sqrt()
        return F.cross_entropy(z / spread if measure.startswith("normalised") else z, y)

    def loss_at(moves):
        before = [w.detach().clone() for w in weights]
        for w, move in zip(weights, moves, strict=True):
            w.data += move
        found = loss().item()
        for w, value in zip(weights, before, strict=True):
            w.data.copy_(value)
        return found

    def curved(v):
        return flat(torch.autograd.grad(flat(slopes) @ v, weights, retain_graph=True))

    loss().backward()
    named = {w for name, w in model.named_parameters(remove_duplicate=False) if fnmatch(name, pattern)}
    weights = [w for w in model.parameters() if w in named and w.grad is not None]
    if measure.endswith("worst"):
        return max(0, loss_at([0.002 * w.detach().abs() * w.grad.sign() for w in weights]) - loss().item())
    if measure.endswith("average"):
        noises = [[0.1 * w.detach().abs() * torch.randn_like(w) for w in weights] for _ in range(2)]
        return sum(loss_at([sign * d for d in noise]) for noise in noises for sign in (1, -1)) / 4 - loss().item()
    slopes, size = torch.autograd.grad(loss(), weights, create_graph=True), len(flat(weights))
    if measure == "hessian_trace":
        return sum((v @ curved(v)).item() for v in (2 * torch.empty(size).bernoulli_(0.5) - 1 for _ in range(2))) / 2
    hessian = LinearOperator((size, size), lambda v: curved(torch.tensor(v.ravel())).numpy(), dtype="float32")
    return eigsh(hessian, 1, which="LA", tol=1e-2, ncv=8)[0].item()
