"""Rebuilding a trained predictor from its checkpoint."""

from pathlib import Path
from typing import Any

from domainbed_sharp.algorithms.hparams import plain
from domainbed_sharp.engines import get_engine
from domainbed_sharp.engines.engine import Engine
from domainbed_sharp.hook.weights import load_state, read_checkpoint
from domainbed_sharp.measures.isolation import forked_generators
from domainbed_sharp.records.folder import RunFolder


def load_model(path: str | Path, device: str = "cpu") -> Any:
    """The predictor in a model.pkl or model_best.pkl, ours or DomainBed's, in evaluation mode.

    Call its `predict(x)`. Nothing is downloaded, and a file that would run code is refused. A model of the
    domainbed engine needs a DomainBed checkout. Given a run folder, it loads model.pkl.
    """
    checkpoint = read_checkpoint(RunFolder(path).model if Path(path).is_dir() else Path(path))
    with forked_generators():
        return build_predictor(checkpoint).to(device)


def engine_of(checkpoint: dict[str, Any]) -> Engine:
    return get_engine(checkpoint.get("engine", "domainbed"))


def saved_hparams(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's hyper-parameters. Switches that DomainBed gained after it was saved stay off."""
    later = dict.fromkeys(["resnet50_augmix", "vit", "dinov2", "lars", "freeze_bn"], False)
    return later | {name: plain(value) for name, value in checkpoint["model_hparams"].items()}


def build_predictor(checkpoint: dict[str, Any]) -> Any:
    engine, hparams = engine_of(checkpoint), saved_hparams(checkpoint)
    shape = tuple(checkpoint["model_input_shape"])
    base = engine.recipe(checkpoint["args"]["algorithm"]).base
    with engine.building(hparams, pretrained=False):
        model = engine.make_algorithm(
            base, shape, checkpoint["model_num_classes"], checkpoint["model_num_domains"], hparams
        )
    load_state(model, checkpoint["model_dict"])
    model.eval()
    return model
