"""Other people's results, from published.toml."""

from dataclasses import dataclass
from importlib.resources import files
from statistics import fmean

import msgspec


@dataclass(frozen=True)
class Published:
    name: str
    source: str
    url: str
    backbone: str
    selection: str
    accuracy: dict[str, list[float]]
    protocol: str = ""

    @property
    def note(self) -> str:
        how = ", ".join(filter(None, [self.backbone, f"{self.selection} selection", self.protocol]))
        return f"From {self.source} ({self.url.split('/', 2)[2].split('/blob/')[0]}): {how}."

    def of_target(self, dataset: str, env: int) -> float | None:
        by_target = self.accuracy.get(dataset, [])[:-1]
        return by_target[env] / 100 if env < len(by_target) else None

    def mean(self, datasets: list[str]) -> float | None:
        whole = all(name in self.accuracy for name in datasets)
        return fmean(self.accuracy[name][-1] for name in datasets) / 100 if whole else None


def published_rows() -> list[Published]:
    text = files(__package__).joinpath("published.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Published]])["rows"]
