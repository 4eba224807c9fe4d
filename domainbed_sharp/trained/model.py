"""Rebuilding a trained predictor from its model.pkl."""

from pathlib import Path
from typing import Any

from domainbed_sharp.algorithms.hparams import plain
from domainbed_sharp.catalogues import get_catalogue
from domainbed_sharp.catalogues.catalogue import Catalogue
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.state.weights import load_state, read_model_file
from domainbed_sharp.trained.ensemble import Ensemble

MEMBERS = "model_members"  # in an ensemble's model.pkl, the files beside it that hold its weights


def load_model(path: str | Path, device: str = "cpu") -> Any:
    """The predictor in a model.pkl or model_best.pkl, ours or DomainBed's, in evaluation mode.

    Call its `predict(x)`. Nothing is downloaded, and a file that would run code is refused. A model of the
    domainbed engine needs a DomainBed checkout. Given a run folder, it loads model.pkl.
    """
    file = RunFolder(path).model if Path(path).is_dir() else Path(path)
    with forked_generators():
        return build_predictor(read_model_file(file), file.parent).to(device)


def catalogue_of(saved: dict[str, Any]) -> Catalogue:
    return get_catalogue(saved.get("engine", "domainbed"))


def saved_hparams(saved: dict[str, Any]) -> dict[str, Any]:
    """The file's hyper-parameters. Switches that DomainBed gained after it was saved stay off."""
    later = dict.fromkeys(["resnet50_augmix", "vit", "dinov2", "lars", "freeze_bn"], False)
    return later | {name: plain(value) for name, value in saved["model_hparams"].items()}


def build_predictor(saved: dict[str, Any], folder: Path) -> Any:
    if MEMBERS in saved:
        return Ensemble([folder.resolve() / Path(name).name for name in saved[MEMBERS]], _build_one).eval()
    return _build_one(saved)


def _build_one(saved: dict[str, Any]) -> Any:
    catalogue, hparams = catalogue_of(saved), saved_hparams(saved)
    shape = tuple(saved["model_input_shape"])
    base = catalogue.recipe(saved["args"]["algorithm"]).base
    with catalogue.building(hparams, pretrained=False):
        model = catalogue.make_algorithm(base, shape, saved["model_num_classes"], saved["model_num_domains"], hparams)
    load_state(model, saved["model_dict"])
    model.eval()
    return model
