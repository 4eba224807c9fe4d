"""The optimisers, the schedule, the margin and the averagers that start from the first weights."""

import copy
import math
from importlib import import_module

import pytest
import torch
from scipy.stats import beta
from support import build, random_batches, rows
from torch.nn import functional as F

from domainbed_sharp import load_model, open_run
from domainbed_sharp.algorithms.optimization import chosen_optimizer


def gradients(algorithm, batches):
    x, y = (torch.cat(part) for part in zip(*batches, strict=True))
    return torch.autograd.grad(F.cross_entropy(algorithm.predict(x), y), list(algorithm.parameters()))


@pytest.mark.parametrize("kind", ["adam", "adamw", "sgd"])
def test_two_exact_steps_under_a_schedule(engine, kind):
    with chosen_optimizer(kind, torch.optim, also_sgd=False):
        algorithm = build(engine, "ERM", backbone="mlp", lr=0.01, weight_decay=0.1, schedule="cosine").double()
    twin = copy.deepcopy(algorithm.base)
    first, second = ([0 * p for p in twin.parameters()] for _ in range(2))
    for step in range(2):
        batches = [(x.double(), y) for x, y in random_batches(step)]
        rate = 0.01 * (1 + math.cos(math.pi * step / 4)) / 2
        for i, (p, g) in enumerate(zip(twin.parameters(), gradients(twin, batches), strict=True)):
            g = g if kind == "adamw" else g + 0.1 * p.data
            first[i] = 0.9 * first[i] + (g if kind == "sgd" else 0.1 * g)
            second[i] = 0.999 * second[i] + 0.001 * g**2
            adam = first[i] / (1 - 0.9 ** (step + 1)) / ((second[i] / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8)
            decay = 0.1 * p.data if kind == "adamw" and p.ndim > 1 else 0
            p.data -= rate * ((first[i] if kind == "sgd" else adam) + decay)
        algorithm.update(batches)
    torch.testing.assert_close(algorithm.state_dict(), twin.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["IRM+SAM", "DANN", "Fish"])
def test_the_schedule_follows_the_runs_step(host, train, monkeypatch, algorithm):
    """IRM builds its optimiser again, SAM calls it twice, DANN has two, and Fish builds one at each step."""
    seen = []
    hparams = {"optimizer": "sgd", "schedule": "cosine", "warmup_steps": 2, "irm_penalty_anneal_iters": 3}
    monkeypatch.setattr(import_module("torch.optim.sgd"), "sgd", lambda *_, lr, **__: seen.append(lr))
    train("cnn", "--engine", "domainbed", "--algorithm", algorithm, "--steps", 5, lr_d=1e-3, lr_g=1e-3, **hparams)
    expected = [0.5e-3, 1e-3, 1e-3, 0.75e-3, 0.25e-3]
    assert seen == pytest.approx([rate for rate in expected for _ in range(2 if algorithm == "Fish" else 1)])


def test_the_margin_is_clipoods(train):
    margin = train("clip", "--steps", 1, head="fixed_text", lr=1e-12, text_margin=0.3, batch_size=1, tune="last:1")
    opened = open_run(margin)
    text, scale = F.normalize(opened.model.classifier.weight), opened.model.classifier.weight[0].norm()
    losses = []
    for env in (1, 2):
        x, y = (
            torch.stack([torch.as_tensor(each) for each in part])
            for part in zip(*opened.splits[env, "in"], strict=True)
        )
        cosines = opened.model.featurizer(x) @ text.T
        losses.append(F.cross_entropy(scale * (cosines + 0.3 * (1 - text[y] @ text.T)), y, reduction="none"))
    logged = rows(margin / "results.jsonl")[0]["loss"]
    assert ((losses[0][:, None] + losses[1]) / 2 - logged).abs().min() < 1e-3


def iterates(engine, name, **hparams):
    algorithm = build(engine, name, backbone="mlp", **hparams)
    path = [copy.deepcopy(algorithm.base.state_dict())]
    for step in range(4):
        algorithm.update(random_batches(step))
        path.append(copy.deepcopy(algorithm.base.state_dict()))
    return algorithm.state_dict(), path


@pytest.mark.parametrize("shape", [0.5, 2.0])
def test_bma_weights_the_iterates_by_a_beta_density(engine, shape):
    found, path = iterates(engine, "BMA", bma_beta=shape)
    weights = beta.pdf([(t + 0.5) / 5 for t in range(5)], shape, shape)
    expected = {
        name: sum(w * each[name] for w, each in zip(weights / weights.sum(), path, strict=True)) for name in found
    }
    torch.testing.assert_close(found, expected)


def test_wise_lies_between_the_start_and_the_end(engine):
    found, path = iterates(engine, "WiSE", wise_alpha=0.3)
    torch.testing.assert_close(found, {name: 0.7 * path[0][name] + 0.3 * path[-1][name] for name in found})


def test_wise_mixes_loras_weights_and_not_only_its_factors(train):
    def weight(algorithm, **hparams):
        folder = train("clip", "--algorithm", algorithm, head="text", tune="lora:2", lr=0.05, **hparams)
        return load_model(folder).featurizer.network.transformer.resblocks[0].attn.in_proj_weight

    start, end = weight("ZeroShot"), weight("ERM")
    assert (start - end).abs().max() > 0.01
    torch.testing.assert_close(weight("WiSE", wise_alpha=0.3), 0.7 * start + 0.3 * end)
