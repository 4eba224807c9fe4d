"""A split's predictions counted by class and by group, and the scores that follow from those counts."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from domainbed_sharp.store.quantities import CLASS_SCORES


class Counts:
    """`groups` has a number for each position of the split, or -1 where an example is in no group."""

    def __init__(self, n_classes: int, groups: NDArray | None = None, with_pairs: bool = False) -> None:
        self.n, self.right, self.predicted = np.zeros((3, n_classes), int)
        self.pairs: Counter[tuple[int, int]] | None = Counter() if with_pairs else None
        self._groups = None if groups is None or not (groups >= 0).any() else groups + 1
        self._group_n, self._group_right = np.zeros((2, 1 if self._groups is None else self._groups.max() + 1), int)

    def add(self, labels: NDArray, predicted: NDArray, positions: NDArray) -> None:
        right = labels == predicted
        counted = [(self.n, labels), (self.right, labels[right]), (self.predicted, predicted)]
        if self._groups is not None:
            counted += [(self._group_n, self._groups[positions]), (self._group_right, self._groups[positions][right])]
        for total, values in counted:
            total += np.bincount(values, minlength=len(total))
        if self.pairs is not None:
            codes, counts = np.unique(labels * len(self.n) + predicted, return_counts=True)
            self.pairs.update(dict(zip((divmod(c, len(self.n)) for c in codes.tolist()), counts.tolist(), strict=True)))

    def scores(self) -> dict[str, float]:
        """The scores over the classes and the groups that the split has.

        >>> counts = Counts(3)
        >>> counts.add(np.array([0, 0, 0, 1]), np.array([0, 0, 0, 0]), np.arange(4))
        >>> {name: round(value, 2) for name, value in counts.scores().items()}
        {'balanced_accuracy': 0.5, 'macro_f1': 0.43, 'worst_class_accuracy': 0.0}
        """
        n, right, predicted = (each[self.n > 0] for each in (self.n, self.right, self.predicted))
        found = [(right / n).mean(), (2 * right / (n + predicted)).mean(), (right / n).min()]
        present = 1 + np.flatnonzero(self._group_n[1:])
        found += [(self._group_right[present] / self._group_n[present]).min()] if len(present) else []
        return dict(zip(CLASS_SCORES, map(float, found), strict=False))

    def confusion(self) -> list[dict[str, Any]]:
        """For each true class, the classes that were predicted for it, and how often."""
        rows: dict[int, dict[str, Any]] = {}
        for (label, predicted), count in sorted((self.pairs or {}).items()):
            row = rows.setdefault(label, {"class": label, "predicted": [], "counts": []})
            row["predicted"].append(predicted)
            row["counts"].append(count)
        return list(rows.values())
