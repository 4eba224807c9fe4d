"""Where a network can come from, by the prefix of the hyper-parameter `backbone`."""

from collections.abc import Iterator, Mapping
from typing import Any

from domainbed_sharp.networks.clip_models import Clip
from domainbed_sharp.networks.plan import Plan, chosen_backbone, spelling_problems
from domainbed_sharp.networks.python_modules import PythonModule
from domainbed_sharp.networks.small import Cnn, Mlp
from domainbed_sharp.networks.source import Source
from domainbed_sharp.networks.timm_models import Timm
from domainbed_sharp.networks.weight_files import file_and_part
from domainbed_sharp.store.description import NEW_NETWORK, Network
from domainbed_sharp.store.fingerprints import Fingerprints, contents_fingerprint

SOURCES: dict[str, type[Source]] = {"mlp": Mlp, "cnn": Cnn, "timm:": Timm, "clip:": Clip, "python:": PythonModule}


def source_of(spec: object, kept: Network = NEW_NETWORK) -> Source | None:
    prefix, colon, name = str(spec).partition(":")
    return SOURCES[prefix + colon](name, kept) if prefix + colon in SOURCES else None


def pretrained_fingerprints(hparams: Mapping[str, Any], kept: Network = NEW_NETWORK) -> Fingerprints:
    """The fingerprints of the files that the first weights are read from, as far as they are on this machine."""
    spec, file = hparams.get("frozen_features") or hparams.get("backbone"), Plan.of(hparams).weights
    source = source_of(spec, kept)
    found = {f"the checkpoint of {spec}": source.fingerprint()} if source and not file else {}
    if file and (path := file_and_part(file)[0]).is_file():
        found[f"the checkpoint {hparams['weights']}"] = contents_fingerprint([(str(path), None)])[:12]
    return {name: value for name, value in found.items() if value}


def frozen_fingerprints(hparams: Mapping[str, Any], kept: Network = NEW_NETWORK) -> Fingerprints:
    """The fingerprints of the network behind `frozen_features`, which is part of the model but not in its file."""
    return pretrained_fingerprints({"frozen_features": hparams.get("frozen_features")}, kept)


def network_problems(hparams: Mapping[str, Any]) -> Iterator[str]:
    """The problems that show without building the network."""
    yield from (misspelt := list(spelling_problems(hparams)))
    for key, kinds in (("backbone", list(SOURCES.values())), ("frozen_features", [Timm])):
        source = source_of(hparams.get(key))
        if source and type(source) in kinds:
            yield from source.problems()
        elif hparams.get(key) is not None:
            forms = " or ".join(f'"{kind.form}"' for kind in kinds)
            yield f"The hyper-parameter {key} must be {forms}, not {hparams[key]!r}."
    if hparams.get("frozen_features") and chosen_backbone(hparams) != "mlp":
        yield "frozen_features puts an MLP on cached features, so leave `backbone` unset."
    if misspelt:
        return
    plan = Plan.of(hparams)
    if hparams.get("frozen_features") and not plan.is_plain:
        yield 'frozen_features takes no weights, head or tune. Name the network as `backbone`, with tune "head".'
    elif plan.tune != "all" and plan.backbone in ("mlp", "cnn") and not plan.weights:
        yield f"tune {plan.tune!r} would freeze the random weights of {plan.backbone!r}. Use a pretrained backbone."
    if plan.has_text_head and not isinstance(source_of(plan.backbone), Clip):
        yield f'The head {plan.head!r} embeds the names of the classes, so it needs a backbone such as "clip:ViT-B-32".'
    if plan.head != "random" and hparams.get("nonlinear_classifier"):
        yield f"The head {plan.head!r} takes the place of the classifier, so leave nonlinear_classifier unset."
