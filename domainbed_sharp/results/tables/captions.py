"""The sentences that say what the numbers of a table are."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from domainbed_sharp.errors import counted
from domainbed_sharp.results.analysis.frame import Results
from domainbed_sharp.results.analysis.selection import GROUP, searched, single
from domainbed_sharp.results.grouping.comparability import text
from domainbed_sharp.results.grouping.labels import LabelledRow
from domainbed_sharp.results.reading.metrics import CALIBRATED, MAIN_BOUND, Address
from domainbed_sharp.store.warnings import listed

_WHOSE = {
    "train": "the training data of the source domains, not the target",
    "val": "held-out examples of the source domains",
    "target": "the target",
}


def meanings(results: Results, metrics: Collection[str], for_paper: bool = False) -> list[str]:
    """What each metric but the accuracy means, by the title of its column. Each thing is said once."""
    titles, defined = results.titles([name for name in metrics if name != "accuracy"]), dict[Address, str]()
    whose: dict[tuple[str, str], list[str]] = defaultdict(list)
    settings: dict[tuple[str, str], list[str]] = defaultdict(list)
    for metric, title in titles.items():
        address, quantity = Address.of(metric), results.quantity(metric)
        if (front := address._replace(where="")) not in defined:
            own = results.quantity(str(front))
            subject = own.title or str(front)
            meaning = own.meaning or ("a limit on the target's error" if metric == MAIN_BOUND else "")
            meaning += "; lower is flatter" if meaning and front.name in CALIBRATED else ""
            named = subject if for_paper or not own.title or front.term else f"{subject} ({front})"
            defined[front] = f"{named} is {meaning}." if meaning else ""
            used = [f"{key}={text(value)}" for key, value in own.settings.items() if value != []]
            if used and not (front.term and front.name in titles):
                settings["use", ", ".join(used)].append(subject)
        if quantity.where and address.name != MAIN_BOUND and address.where != "target":
            whose["describe", _WHOSE[quantity.where]].append(title)
    return [*filter(None, defined.values())] + [
        f"{joined(names)} {verb}{'' if names[1:] else 's'} {what}."
        for (verb, what), names in (whose | settings).items()
    ]


def selection_sentences(results: Results, rule: str, rows: Collection[LabelledRow]) -> list[str]:
    runs = results.ends[results.ends["run"].isin([run.path for each in rows for run in each.row.runs])]
    # A run that was cut has no last step, at which `oracle` compares the draws.
    draws = set(single(searched(runs[runs["last"]] if rule == "oracle" else runs)).groupby(GROUP).size())
    among = f", among {spanned(draws, 'draw')} of hyper-parameters" if draws and rule != "last" else ""
    sentences = [f"Selection rule: {results.title(rule)}{among}."]
    if rule not in ("last", "oracle") and runs["averaged"].any():
        sentences.append("An averager's row is its final average.")
    if sizes := set(runs["members"]) - {0}:
        sentences.append(f"Ensembles and soups have {spanned(sizes, 'member')}.")
    return sentences


def trials_sentence(counts: Counter[int]) -> str:
    """`counts` says how many cells have each number of trials."""
    if max(counts, default=1) == 1:
        return "From 1 trial."
    usual = f", and over {counts.most_common(1)[0][0]} where no footnote says otherwise" if len(counts) > 1 else ""
    return f"Mean ± standard error over {spanned(counts, 'trial')}{usual}."


def joined(names: list[str]) -> str:
    """
    >>> joined(["a"]), joined(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def spanned(counts: Collection[int], noun: str) -> str:
    """
    >>> spanned({1}, "draw"), spanned({2, 3, 5}, "trial")
    ('1 draw', '2 to 5 trials')
    """
    return (f"{min(counts)} to " if min(counts) < max(counts) else "") + counted(max(counts), noun)


def ratio_sentence(baseline: str) -> str:
    return f"Across datasets, sharpness is the geometric mean of its ratio to that of {baseline}."


def protocol_sentences(rows: Iterable[LabelledRow]) -> list[str]:
    found: dict[str, None] = {}
    for each in rows:
        dataset, protocol = each.row.dataset, each.row.runs[0].description.protocol
        validation = [each.row.environments[env] for env in protocol.envs("validation")]
        sentences = {
            "WILDSCamelyon and WILDSFMoW follow DomainBed's protocol, so their figures are not those of the WILDS "
            "leaderboard. Camelyon17 and FMoW have the official splits.": dataset.startswith("WILDS"),
            f"{dataset} has WILDS's official splits. Its leaderboard gives standard deviations.": protocol.score,
            f"{dataset} has its own splits.": protocol.own_splits and not protocol.score,
            f"On {dataset}, {listed(validation)} is held out for validation.": validation and not protocol.pooled,
            f"The source domains of {dataset} are evaluated as one.": protocol.pooled and not protocol.score,
        }
        found |= {sentence: None for sentence, applies in sentences.items() if applies}
    return list(found)
