"""What is wrong with a run's splits, found before it trains: leaks, labels that disagree, and misread pictures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from domainbed_sharp.data.fingerprints import class_names, environment_names
from domainbed_sharp.data.folders import Images
from domainbed_sharp.data.overlap import TOLERATED, Examples, joined, of_environments, of_split, overlap, subject_leak
from domainbed_sharp.data.scales import scale_problem
from domainbed_sharp.data.splits import Split
from domainbed_sharp.data.transforms import is_standard
from domainbed_sharp.errors import refuse
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.protocol import Role
from domainbed_sharp.store.warnings import WarningRecord, listed

MAX_CLASSES = 65  # that are named
_USES = {
    "source": {"in": "to train on", "out": "to select by"},
    "validation": {"in": "to select by"},
    "target": {"in": "to test on", "out": "for `oracle`", "uda": "without labels"},
}


class SplitCheck:
    """Making one refuses what would make the scores wrong. What it tolerates is in `notes` and `warnings`."""

    def __init__(self, dataset: Any, splits: Mapping[tuple[int, str], Split], config: RunConfig) -> None:
        self._examples = {key: of_split(dataset, key[0], split) for key, split in splits.items()}
        self._dataset = dataset = getattr(dataset, "original", dataset)
        self._names, self.classes, self._protocol = environment_names(dataset), class_names(dataset), config.protocol
        self._roles: Sequence[Role] = config.protocol.roles or [
            "target" if env in config.test_envs else "source" for env in range(len(dataset))
        ]
        self.notes: list[str] = []
        self.warnings = list(self._untrained_classes())
        off_scale = scale_problem(of_environments(dataset)) if type(dataset[0]) is Images else None
        problems = [*self._unlike_classes(), *filter(None, [off_scale]), *self._leaks()]
        refuse(problems, f"Cannot train on {config.dataset}")

    def sizes(self) -> dict[tuple[str, Role], str]:
        """Each domain's sizes in words, for each part that it plays."""
        found = defaultdict(list)
        for (env, name), own in sorted(self._examples.items(), key=lambda item: item[0]):
            if use := _USES.get(role := self._roles[env], {}).get(name):
                found[self._names[env], role].append(f"{len(own):,} {use}")
        return {place: " and ".join(parts) for place, parts in found.items()}

    def _of(self, *roles: Role, split: str | None = None) -> Examples:
        own = self._examples.items()
        return joined(each for (env, name), each in own if self._roles[env] in roles and split in (None, name))

    def _leaks(self) -> Iterator[str]:
        sources, fixed = self._of("source"), self._protocol.own_splits
        for env, role in enumerate(self._roles):
            name, own = self._names[env], {split: each for (e, split), each in self._examples.items() if e == env}
            if role == "target":
                others = joined([sources, self._of("validation")])
                yield from self._shared(env, joined(own.values()), others, f"the target {name}", "the other domains")
            if role == "validation":
                yield from self._shared(env, own["in"], sources, f"the validation domain {name}", "the sources")
            if role == "target" and fixed and "out" in own:
                yield from self._shared(env, own["in"], own["out"], f"the test rows of {name}", "its val rows")
        held_out, trained = self._of("source", split="out"), self._of("source", split="in")
        if fixed:
            yield from self._shared(None, held_out, trained, "the sources' val rows", "their train rows")
        elif overlap(held_out, trained).is_copied:  # DomainBed's own protocol, which must stay repeatable
            cause = f"The sources repeat many pictures, so over {TOLERATED:.0%} of their out-splits are trained on."
            mend = "Validation accuracy and the bounds on the sources are too good. Keep one copy of each picture."
            self.warnings.append(WarningRecord("copies", cause, mend))

    def _shared(self, env: int | None, held_out: Examples, others: Examples, one: str, other: str) -> Iterator[str]:
        found = overlap(held_out, others)
        sentence = f"Of the {found.n:,} pictures in {one}, {found.copies:,} can also be found in {other}"
        if found.subjects:
            yield subject_leak(found.subjects, one, other)
        elif found.is_copied and env is not None and self._is_a_view(env, others):
            mend = "Its own transform may change them, but the model has seen what they show."
            self.warnings.append(WarningRecord("copies", f"{sentence}.", mend))
        elif found.is_copied:
            yield f"{sentence}, such as {found.first_copy}. So the scores would be too good. Remove the copies."
        elif found.copies:
            self.notes.append(f"{sentence}.")

    def _is_a_view(self, env: int, others: Examples) -> bool:
        """A fork may make its domains by passing the very same files through different transforms."""
        transforms = [getattr(self._dataset[each], "transform", None) for each in range(len(self._dataset))]
        return (
            type(self._dataset[env]) is not Images
            and not is_standard(transforms[env])
            and list(map(repr, transforms)).count(repr(transforms[env])) == 1
            and self._examples[env, "in"]["path"][0] in others["path"]
        )

    def _unlike_classes(self) -> Iterator[str]:
        """Each ImageFolder numbers the class folders that it has itself."""
        classes = {
            name: list(getattr(self._dataset[env], "classes", ()))
            for env, name in enumerate(self._names)
            if not getattr(self._dataset[env], "target_transform", None)
        }
        every = set().union(*classes.values())
        for name, own in classes.items():
            if own and (lacking := every - {*own}):
                yield (
                    f"The domain {name} lacks the class {listed(sorted(map(str, lacking)))}, so its labels would mean "
                    "other classes. Give each domain the same class folders. If your dataset maps the labels itself, "
                    "give each environment the same `classes`."
                )

    def _untrained_classes(self) -> Iterator[WarningRecord]:
        trained, tested = (self._of(role, split="in")["label"] for role in ("source", "target"))
        unseen = [self.classes[label] for label in np.setdiff1d(tested, trained) if 0 <= label < len(self.classes)]
        if unseen and trained.min(initial=0) >= 0:
            cause = f"No source trains on the class {listed(unseen)}, which the target has, so no model can learn it."
            yield WarningRecord("classes", cause, "Check its spelling, or expect those pictures to be errors.")


def description_lines(dataset: str, checks: Sequence[SplitCheck]) -> list[str]:
    """The classes, and each domain's splits in every part that it plays in those runs."""
    by_domain = defaultdict(list)
    for (name, role), sizes in {k: v for check in checks for k, v in check.sizes().items()}.items():
        by_domain[name].append(f"as a {role}{' domain' if role == 'validation' else ''}, {sizes}")
    return [
        f"The classes of {dataset} are, in order: {listed(checks[0].classes, most=MAX_CLASSES)}.",
        *(f"  {name}: {'; '.join(sorted(parts))}" for name, parts in by_domain.items()),
        *(f"note: {note}" for note in dict.fromkeys(note for check in checks for note in check.notes)),
    ]
