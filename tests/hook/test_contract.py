"""Every registered measure and bound, on DomainBed's algorithms and backbones, in both loops and precisions.

A cross-section runs by default. `pytest -m whole` runs the whole product.
"""

import json
from itertools import product

import pytest
import timm
import torchvision
from support import few_photographs, rows, skip_what_the_checkout_cannot_run

from domainbed_sharp.bounds.registered import BOUNDS
from domainbed_sharp.measures import MEASURES
from domainbed_sharp.measures.readout import FREE_MEASURES
from domainbed_sharp.results.reading.domainbed_names import _ALGORITHMS

BACKBONES = {
    "mlp": ("Debug28", {"backbone": "mlp"}),
    "cnn": ("Debug28", {}),
    "resnet": ("PACS", {"resnet18": True, "resnet50_augmix": False, "image_size": 16}),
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
def test_everything_has_a_value(host, test_data, rough, dbsharp, tmp_path, algorithm, backbone, loop, precision):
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
    dbsharp("train", *flags, "--skip_model_save", "--output_dir", tmp_path / "run")
    for row in rows(tmp_path / "run/sharpness.jsonl"):
        names = [*FREE_MEASURES, *(MEASURES if row["split"] == "in" else ())]
        assert all(isinstance(row[name], float) for name in names), row
    values = {
        (row["bound"], row["loss"]): row["value"] for row in rows(tmp_path / "run/bounds.jsonl") if not row["env"]
    }
    assert values.keys() == {(name, loss) for name in BOUNDS for loss in BOUNDS[name].losses}
    assert None not in values.values()
