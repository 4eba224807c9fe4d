"""Networks, heads and algorithms that cannot work together."""

from collections.abc import Iterator, Mapping
from typing import Any

from domainbed_sharp.algorithms import optimization
from domainbed_sharp.errors import UserError
from domainbed_sharp.host.catalogue import Catalogue
from domainbed_sharp.networks.factory import Networks
from domainbed_sharp.networks.plan import Plan
from domainbed_sharp.networks.sources import network_problems
from domainbed_sharp.store.job import Job


def pairing_problems(catalogue: Catalogue, job: Job, hparams: Mapping[str, Any]) -> Iterator[str]:
    """The problems that show without building anything. `hparams` are ours."""
    found = list(network_problems(hparams))
    found += filter(
        None, (each.problem(hparams[each.name]) for each in optimization.HPARAMS if hparams.get(each.name) is not None)
    )
    yield from found
    if found:
        return
    plan = Plan.of(hparams)
    recipe, backbone = catalogue.recipe(job.algorithm), plan.backbone
    own = recipe.base if recipe.own_base else None
    if catalogue.name == "standalone" and backbone is None:
        if catalogue.has_own_pictures(job.dataset):
            yield job.dataset + """ needs a backbone on this engine: --hparams '{"backbone": "timm:resnet18"}'."""
        backbone = "mlp"
    if own == "ConvRSC" and backbone == "mlp":
        yield 'ConvRSC masks convolutional maps, and the MLP has no convolutions. Use the backbone "cnn".'
    if own == "ConvRSC" and plan.tune != "all":
        yield 'ConvRSC masks maps by their gradients, which a frozen stage has none of. Use tune "all", or RSC.'
    if own == "MIRO" and backbone in ("mlp", "cnn"):
        yield 'MIRO needs a pretrained ResNet or transformer. Use a backbone such as "timm:resnet18.a1_in1k".'
    if own == "MIRO" and plan.tune == "head":
        yield 'MIRO keeps features close to their start, and under tune "head" none can move. Use ERM.'
    if plan.head == "own" and not plan.weights and not (backbone or "").startswith(("timm:", "python:")):
        who = (
            "ZeroShot takes the text head of a clip: backbone, or else" if recipe.is_untrained else 'The head "own" is'
        )
        yield f"{who} the network's own classifier. That needs `weights`, or a timm: or python: backbone that has one."
    unfit = recipe.traits.no_head or (recipe.traits.no_fixed_head if plan.head == "fixed_text" else None)
    if unfit and plan.head != "random":
        yield f'{recipe.base} cannot take the head {plan.head!r}: {unfit}. Use the head "random".'
    if recipe.averager == "WiSE" and plan.head == "random" and job.execution.shared_start != "probe":
        yield 'WiSE mixes in the first weights, which must classify. Use a text head, "own", or --shared_start probe.'
    steps = job.steps or catalogue.dataset_class(job.dataset).N_STEPS
    if (hparams.get("warmup_steps") or 0) >= steps:
        yield f"warmup_steps ({hparams['warmup_steps']}) must be fewer than the run's {steps} steps."
    if hparams.get("optimizer") and recipe.traits.has_lars and hparams.get("lars"):
        yield f"lars and optimizer both choose the optimiser of {recipe.base}. Leave one out."


def check_built(
    catalogue: Catalogue, networks: Networks, hparams: Mapping[str, Any], algorithm: str, n_domains: int
) -> None:
    """What shows only once the algorithm is built."""
    recipe = catalogue.recipe(algorithm)
    plan, base, one_loss = networks.plan, recipe.base, recipe.traits.known and not recipe.traits.no_step_rule
    if not plan.is_plain and not networks.n_featurizers:
        raise UserError(
            f"{base} builds its network itself, so backbone, weights, head and tune would have no effect. Let it "
            "call networks.Featurizer, or leave them out."
        )
    if plan.head != "random" and not networks.n_heads:
        raise UserError(
            f"{base} does not build its classifier with networks.Classifier on the features, so it cannot take the "
            f'head {plan.head!r}. Use the head "random".'
        )
    if hparams.get("text_margin") and n_domains == len(networks.classes) and not one_loss:
        raise UserError(
            f"With as many sources as classes, text_margin cannot tell {base}'s loss on the classes from one on the "
            "domains. Leave it out."
        )
