"""adaptive_trace and fisher_trace, against the dense Gauss-Newton matrix and controls whose answer is known."""

import copy
import json

import numpy as np
import pytest
import torch
from support import TINY, coloured_tree, described, local_clip, rows
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from domainbed_sharp import UserError, measure, open_run
from domainbed_sharp.measures import traces
from domainbed_sharp.measures.measure import Effort
from domainbed_sharp.networks import lora
from domainbed_sharp.networks.heads import TextHead
from domainbed_sharp.state.isolation import forked_generators

NAMES = ["fisher_trace", "adaptive_trace"]


class Through(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.layers_, self.function = nn.ModuleList(layers), forward

    def forward(self, x):
        return self.function(x, *self.layers_)


def vit():
    net = VisionTransformer(4, 2, 1, 3, embed_dim=4, depth=2, num_heads=2, mlp_ratio=1)
    for weight in net.parameters():
        weight.data += 0.4 * torch.randn_like(weight)
    return net


def with_lora():
    net = vit().requires_grad_(False)
    for factor in lora.adapt(net, 2):
        factor.data.normal_(std=0.4)
    return net


NETWORKS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(12, 4)
    ),
    "vit": vit,
    "lora": with_lora,
    "tied": lambda: Through(lambda x, a: a(a(x.flatten(1)).tanh())[:, :3], nn.Linear(16, 16)),
    "product": lambda: Through(lambda x, a: x.flatten(1).sin() @ a.weight, nn.Linear(3, 16, bias=False)),
    "batch": lambda: Through(lambda x, a: a(x.flatten(1) + 2 * x.flatten(1).mean(0)), nn.Linear(16, 3)),
}


def problem(name, dtype=torch.float64):
    with forked_generators(0):
        return NETWORKS[name]().to(dtype), [(4 * torch.randn(n, 1, 4, 4).to(dtype), None) for n in (7, 5)]


def merged(net):
    """A plain network with the same logits, and the entries that trained: under LoRA the queries' and the values'."""
    net = copy.deepcopy(net).eval()
    adapted = {path: each for path, each in net.named_modules() if parametrize.is_parametrized(each)}
    for path, layer in adapted.items():
        plain = nn.Linear(4, 12).to(layer.weight)
        plain.weight.data, plain.bias.data = layer.weight.detach(), layer.bias.detach()
        net.get_submodule(path.rpartition(".")[0]).qkv = plain
    masks = {name: torch.full_like(weight, not adapted) for name, weight in net.named_parameters()}
    for path in adapted:
        masks[f"{path}.weight"][:4] = masks[f"{path}.weight"][8:] = 1
    return net, torch.cat([mask.flatten() for mask in masks.values()])


def dense(net, batches):
    net, trained = merged(net)
    weights = dict(net.named_parameters())

    def logits(flat):
        parts = flat.split([weight.numel() for weight in weights.values()])
        given = {name: part.view_as(weight) for (name, weight), part in zip(weights.items(), parts, strict=True)}
        return torch.cat([torch.func.functional_call(net, given, x) for x, _ in batches])

    flat = nn.utils.parameters_to_vector(weights.values()).detach()
    jacobian, p = torch.autograd.functional.jacobian(logits, flat) * trained, logits(flat).softmax(1)
    matrix = torch.einsum("nci,ncd,ndj->ij", jacobian, p.diag_embed() - p[:, :, None] * p[:, None], jacobian) / len(p)
    return np.array([matrix.trace().item(), (flat.square() @ matrix.diagonal()).item()])


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr("domainbed_sharp.measures.any_model.THOROUGH", Effort(0, 16))


def test_over_many_seeds_it_is_unbiased_and_its_standard_error_covers(monkeypatch):
    """With 16 passes at most, the fewest at which the hook may stop, so that the draws' skew matters most."""
    monkeypatch.setattr("domainbed_sharp.measures.any_model.THOROUGH", Effort(0.05, 16))
    covered = []
    for network in NETWORKS:
        net, batches = problem(network)
        found = [measure(net, batches, NAMES, seed=seed) for seed in range(20)]
        values, errors = (np.array([[each[name + end] for name in NAMES] for each in found]) for end in ("", "_stderr"))
        misses = values - dense(net, batches)
        assert (abs(misses.mean(0)) < 3 * values.std(0) / 20**0.5).all(), network
        assert (values.std(0) < 0.3 * values.mean(0)).all(), network
        covered.append(abs(misses) < 2 * errors)
    assert 0.88 <= np.mean(covered) < 1


def test_it_is_the_divergence_of_the_predictions_under_small_noise():
    net, batches = problem("mlp")
    x, found = torch.cat([x for x, _ in batches]), measure(net, batches, NAMES)
    weights, log_p = {name: each.detach() for name, each in net.named_parameters()}, net(x).log_softmax(1).detach()

    def divergence(name):
        noisy = {k: w + 1e-4 * torch.randn_like(w) * (w if name == "adaptive_trace" else 1) for k, w in weights.items()}
        moved = torch.func.functional_call(net, noisy, x).log_softmax(1)
        return F.kl_div(moved, log_p, reduction="batchmean", log_target=True).item()

    for name in NAMES:
        with forked_generators(0):
            assert found[name] == pytest.approx(np.mean([divergence(name) for _ in range(800)]) * 2e8, rel=0.1)
        assert found[f"{name}_stderr"] <= 0.03 * found[name]


@pytest.mark.parametrize(("name", "first", "second"), [("mlp", 1, 3), ("cnn", 1, 5)])
def test_rescaling_two_layers_against_each_other_moves_only_the_plain_trace(name, first, second, quickly):
    net, batches = problem(name)
    before = measure(net, batches, NAMES)
    for weight in net[first].parameters():
        weight.data *= 30
    net[second].weight.data /= 30
    after = measure(net, batches, NAMES)
    assert after["adaptive_trace"] == pytest.approx(before["adaptive_trace"], rel=1e-9)
    assert after["fisher_trace"] > 50 * before["fisher_trace"]


def test_a_confident_model_keeps_its_digits():
    net, batches = problem("mlp")
    net[3].bias.data[1] = 70
    p = net(x := torch.cat([x for x, _ in batches])).softmax(1).detach()
    expected = (2 * (p[:, 0] + p[:, 2]) * (net[:3](x).detach().square().sum(1) + 1)).mean().item()
    found = measure(net.float(), [(x.float(), None)], NAMES, params=["3.*"])["fisher_trace"]
    assert 0 < expected < 1e-20 and found == pytest.approx(expected, rel=0.1, abs=0)


@pytest.mark.parametrize("name", ["mlp", "lora"])
def test_a_network_in_bfloat16_is_measured_in_float32(name, quickly):
    net, batches = problem(name, torch.bfloat16)
    batches, names = [(x, torch.arange(len(x)) % 3) for x, _ in batches], [*NAMES, "adaptive_worst", "kappa"]
    expected = measure(copy.deepcopy(net).float(), [(x.float(), y) for x, y in batches], names)
    assert measure(net, batches, names) == pytest.approx(expected, rel=1e-4) and expected["adaptive_worst"] > 0
    assert {weight.dtype for weight in net.parameters()} == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_hides_no_layer_of_lora(quickly):
    net, batches = problem("lora")
    batches, names = [(x, torch.arange(len(x)) % 3) for x, _ in batches[:1]], [*NAMES, "adaptive_worst"]
    expected = measure(net, batches, names)
    net.blocks[1] = Through(lambda x, block: checkpoint(block, x, use_reentrant=True), net.blocks[1])
    assert measure(net, batches, names) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["adaptive_trace", "hessian_trace"])
def test_a_wholly_frozen_model_gets_a_message(name):
    net, ((x, _), _) = problem("mlp")
    with pytest.raises(UserError, match="No weight of this model trains"):
        measure(net.requires_grad_(False), [(x, torch.zeros(7).long())], [name])


def last_rows(folder, file="sharpness.jsonl"):
    found = rows(folder / file)
    return [row for row in found if row["step"] == found[-1]["step"]]


def test_both_fall_as_sams_radius_grows_and_each_is_where_it_should_be(dbsharp, tmp_path):
    means = []
    for rho in (0, 0.1, 0.3):
        flags = ["--algorithm", "SAM", "--hparams", json.dumps({"sam_rho": rho, "batch_size": 16}), "--bounds"]
        folder = tmp_path / str(rho)
        dbsharp(
            "train", *TINY, *flags, "--steps", 201, "--checkpoint_freq", 200, "--test_envs", 5, "--output_dir", folder
        )
        taken = [row for row in last_rows(folder) if "adaptive_trace" in row]
        means.append([np.mean([row[name] for row in taken if row["split"] == "out"]) for name in NAMES])
        assert all(row[f"{name}_stderr"] <= 0.05 * row[name] for row in taken for name in NAMES)
    assert (np.diff(means, axis=0) < 0).all()
    places = {(row["step"], row["role"], row["split"]) for row in rows(folder / "sharpness.jsonl") if NAMES[0] in row}
    always = [("source", "out"), ("target", "in")]
    assert places == {(step, *place) for step in (0, 200) for place in always} | {(200, "source", "in")}
    values = {(row["env"], row["split"], name): row[name] for row in taken for name in NAMES}
    for row in last_rows(folder, "blocks.jsonl"):
        assert row["blocks"] == ["layer 1", "layer 2", "layer 3", "head"]
        assert sum(row["values"]) == pytest.approx(values.pop((row["env"], row["split"], row["measure"])))
    assert not values and described(folder)["fixed_head"] is False

    opened = open_run(folder)
    x, row = next(iter(torch.utils.data.DataLoader(opened.splits[5, "in"], 999)))[0], taken[5]
    head = measure(opened.model, [(x, None)], ["adaptive_trace"], params=["classifier.*"])["adaptive_trace"]
    (stored,) = (each for each in last_rows(folder, "blocks.jsonl") if (each["env"], each["measure"]) == (5, NAMES[1]))
    assert stored["values"][-1] == pytest.approx(head, rel=0.2)
    for weight in opened.model.classifier.parameters():
        weight.data /= row["temperature"]
    assert row["calibrated_trace"] == pytest.approx(measure(opened.model, [(x, None)], NAMES)[NAMES[1]], rel=0.15)


@pytest.mark.parametrize(("algorithm", "blocks"), [("ERM", ["resblocks.2", "final"]), ("ZeroShot", None)])
def test_on_clip_it_sees_what_trains_and_never_a_fixed_head(dbsharp, tmp_path, monkeypatch, algorithm, blocks):
    hparams = {"backbone": local_clip(tmp_path / "clip", 0), "head": "fixed_text", "tune": "last:1", "image_size": 32}
    flags = ["--engine", "standalone", "--dataset", "Folders", "--data_dir", coloured_tree(tmp_path / "data")]
    flags += [
        "--hparams",
        json.dumps(hparams | {"data_augmentation": False, "batch_size": 8}),
        "--algorithm",
        algorithm,
    ]
    dbsharp("train", *flags, "--steps", 160 if blocks else 1, "--bounds", "--output_dir", folder := tmp_path / "run")
    row = last_rows(folder)[0]
    assert described(folder)["fixed_head"] and described(folder)["network"]["cached"]
    if blocks:
        assert {tuple(each["blocks"]) for each in rows(folder / "blocks.jsonl")} == {tuple(blocks)}
        opened = open_run(folder)
        monkeypatch.setattr("domainbed_sharp.measures.any_model.THOROUGH", Effort(0.1, 64))
        whole = measure(opened.model, torch.utils.data.DataLoader(opened.splits[0, "in"], 99), NAMES, seed=1)
        for name in NAMES:
            assert abs(row[name] - whole[name]) < 3 * row[f"{name}_stderr"] < row[name]
    else:
        assert row["adaptive_trace"] is None and "No weight of this model trains" in row["reason"]


def test_what_all_the_rows_of_a_text_head_share_is_no_sharpness():
    """Adding one vector to every row changes no prediction. The paper's `kappa` does change, and stays as it is."""
    torch.manual_seed(0)
    below, rows_, x = nn.Linear(5, 6), torch.randn(4, 6), torch.randn(200, 5)
    rows_ -= rows_.mean(0)
    plain, shifted = nn.Linear(6, 4, bias=False), rows_ + 30 * torch.randn(6)
    names, batches = [*NAMES, "adaptive_worst", "adaptive_average", "kappa"], [(x, torch.randint(4, (200,)))]
    text = measure(nn.Sequential(below, head := TextHead(shifted, fixed=False)), batches, names)
    plain.weight.data = rows_
    expected = measure(nn.Sequential(below, plain), batches, names)
    plain.weight.data = shifted
    uncentred = measure(nn.Sequential(below, plain), batches, names)
    assert text == pytest.approx(expected | {"kappa": uncentred["kappa"]}, rel=1e-3) and head.weight.equal(shifted)
    assert uncentred["adaptive_trace"] > 100 * text["adaptive_trace"]


PLUGIN = """
from domainbed_sharp.measures import Measure

class Wrong(Measure):
    needs, when, splits = "logits", "checkpoint", ("val", "target")

    def total(self, outputs):
        return (outputs.logits.argmax(1) != outputs.labels).sum()

class Count(Measure):
    when, splits = "checkpoint", ("val",)

    def __call__(self, model, params, batches):
        return sum((model(x).argmax(1) != y).sum() for x, y in batches)
"""


def test_a_plugins_measures_are_taken_at_every_checkpoint_and_for_any_model(plugin, dbsharp, tmp_path):
    plugin(PLUGIN, "[domainbed_sharp.measures]\nwrong = mine:Wrong\ncount = mine:Count")
    dbsharp("train", *TINY, "--bounds", "--output_dir", tmp_path)
    records = {row["step"]: row for row in rows(tmp_path / "results.jsonl")}
    for row in rows(tmp_path / "sharpness.jsonl"):
        error, val = 1 - records[row["step"]][f"env{row['env']}_{row['split']}_acc"], row["split"] == "out"
        assert row.get("wrong") == (pytest.approx(error) if val == bool(row["env"]) else None)
        assert row.get("count") == (round(error * row["n"]) if val and row["env"] else None)
    batch = torch.eye(4), torch.tensor([0, 1, 1, 3])
    linear = nn.Linear(4, 4, bias=False)
    linear.weight.data = torch.eye(4)
    assert measure(linear, [batch], ["wrong", "count"]) == {"wrong": 0.25, "count": 1}
    plugin(
        PLUGIN.replace('"checkpoint", ("val",)', '"checkpoints", ("val",)'),
        "[domainbed_sharp.measures]\nc = mine:Count",
    )
    assert "Did you mean checkpoint" in dbsharp("train", *TINY, "--output_dir", tmp_path / "again", status=2).err


def test_a_short_run_ends_with_enough_draws_to_trust_its_standard_error(dbsharp, monkeypatch, tmp_path):
    counts, draws = [], traces._draws

    def counted(*arguments):
        found = draws(*arguments)
        counts.append(found.shape[2])
        return found

    monkeypatch.setattr(traces, "_draws", counted)
    monkeypatch.setattr(traces, "FLAT_BATCH", 1)  # so that a pass is one draw, as it is in a deep network
    dbsharp("train", *TINY, "--steps", 20, "--checkpoint_freq", 20, "--output_dir", tmp_path / "run")
    assert counts[-1] >= traces.LEAST_DRAWS
