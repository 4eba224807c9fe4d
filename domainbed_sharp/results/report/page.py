"""Findings, tables and figures on one HTML page that needs no network."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files as package_files
from pathlib import Path

import jinja2
import pandas as pd
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from domainbed_sharp import __version__
from domainbed_sharp.errors import UserError
from domainbed_sharp.results.analysis import comparison
from domainbed_sharp.results.analysis.correlate import correlated
from domainbed_sharp.results.analysis.frame import Results, read_results
from domainbed_sharp.results.figures import layouts, plotting
from domainbed_sharp.results.figures.layouts import Options
from domainbed_sharp.results.reading.metrics import MAIN_BOUND, TERMS
from domainbed_sharp.results.report import findings
from domainbed_sharp.results.report.by_class import class_tables
from domainbed_sharp.results.tables.collected import result_tables
from domainbed_sharp.results.tables.comparison import comparison_tables
from domainbed_sharp.results.tables.correlate import correlation_tables
from domainbed_sharp.results.tables.document import Document, in_order
from domainbed_sharp.results.tables.summary import Summary
from domainbed_sharp.store import outputs
from domainbed_sharp.store.warnings import WarningRecord

MAX_ALGORITHMS = 12  # in a figure
CAPTIONS = {
    "scatter": "sharpness against target accuracy. Lower is flatter. A large point is a mean, with 95% intervals.",
    "terms": "the terms of the bound, which add up to it, and the error that was observed.",
    "layers": "each block's part of the sharpness, with the standard error over trials.",
    "curves": "the selected runs over training, with the standard error over trials.",
    "forest": "paired differences, with 95% intervals over trials.",
    "bounds": "each bound against the true error. It covers the runs above the dashes.",
}


class Report:
    """The report's page. The `baseline` is ERM by default, and without anything to compare that part is left out."""

    def __init__(self, results: Results, baseline: str | None, selection: str) -> None:
        self._results, self._selection, self._asked = results, selection, baseline or "ERM"
        self._pairs, found = None, list[WarningRecord]()
        try:
            metrics = comparison.default_metrics(results)
            self._pairs, found = comparison.comparisons(results.checkpoints, self._asked, selection, metrics)
        except UserError:
            if baseline:
                raise
        self._correlated = correlated(results, None, "last") if results.measures else None
        # `flat` reads every checkpoint's sharpness, which takes long in a large sweep.
        self._others = [r for r in results.rules if r not in (selection, "flat") and not results.selected(r).empty]
        found += self._correlated.warnings if self._correlated else []
        self.warnings = results.warnings_under([selection, *self._others], found)
        self._baseline, shown = results.baseline(baseline), [*results.headline, *results.averages]
        self.table = result_tables([Summary(results, selection, shown)], self.warnings, self._baseline, overview=True)
        self._summary = Summary(
            results, selection, results.metrics(None, [*shown, *(f"{MAIN_BOUND}.{t}" for t in TERMS)])
        )

    def answers(self, dataset: str) -> dict[str, str]:
        own = findings.Answers(self._summary, dataset, self._baseline, self._pairs)
        return {"Most accurate": own.most_accurate(), "Flattest": own.flattest(), "The bound": own.bound()}

    def write(self, output: Path, figures_dir: Path | None = None) -> None:
        results, selection, found, images = self._results, self._selection, self._correlated, []
        for index, (where, kind, figure) in enumerate(
            _figures(results, Options(baseline=self._asked, selection=selection)), start=1
        ):
            png = base64.b64encode(plotting.encoded(figure, "png", 240)).decode()
            images.append({"caption": f"{where}: {CAPTIONS[kind]}", "png": png})
            if figures_dir:
                plotting.save(figure, figures_dir / f"{index}_{re.sub(r'[^A-Za-z0-9]+', '_', where)[:60]}_{kind}")
        compared = Document(notes=["No algorithm can be paired with ERM. Name a `--baseline`."])
        if self._pairs is not None:
            compared = comparison_tables(results, self._pairs, selection, self.warnings)
        others = {
            results.title(rule): result_tables(
                [Summary(results, rule, results.headline)], self.warnings, self._baseline, False
            )
            for rule in self._others
        }
        datasets = list(results.environments)
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters |= {"prose": _prose, "in_order": in_order}
        page = environment.from_string(package_files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
        html = page.render(
            about=f"{results.ends['run'].nunique():,} runs. {outputs.SIGN} {__version__}.",
            answers={name: self.answers(name) for name in datasets},
            cautions={name: findings.cautions(results, name, selection, self.warnings) for name in datasets},
            table=self.table,
            images=images,
            compared=compared,
            predictors={name: list(findings.predictors(found, name)) for name in datasets} if found else {},
            correlated=correlation_tables(results, found, [], self.warnings) if found else Document(),
            by_class=class_tables(results, selection, self._pairs),
            others=others,
        )
        outputs.write(output, html.encode(errors="backslashreplace"))


def _figures(results: Results, usual: Options) -> Iterator[tuple[str, str, Figure]]:
    """Each with what it shows, and its kind."""
    chosen = results.selected(usual.rule)
    # Runs that were measured afterwards have their values at the last step alone.
    measured = chosen.reindex(columns=results.sharpnesses[:1]).notna().any(axis=None)
    of_runs = usual if measured else replace(usual, selection=None)
    if len(results.environments) > 1:
        with suppress(UserError):
            yield "All datasets", "scatter", layouts.draw("scatter", results, of_runs)
    for dataset, own in chosen.groupby("dataset", sort=False):
        labels = list(own["algorithm"].unique())
        where = f"{dataset}, its first {MAX_ALGORITHMS} rows" if labels[MAX_ALGORITHMS:] else str(dataset)
        shown = own[own["algorithm"].isin(labels := labels[:MAX_ALGORITHMS])]
        for kind in CAPTIONS:
            options = replace(
                of_runs if kind in layouts.OF_ALL_RUNS else usual, dataset=str(dataset), algorithms=labels
            )
            with suppress(UserError):  # the sweep has nothing that this figure shows
                if kind == "curves":
                    yield (
                        where,
                        kind,
                        layouts.draw(kind, _at_every_step(results, shown), replace(options, selection=None)),
                    )
                else:
                    yield where, kind, layouts.draw(kind, results, options)


def _at_every_step(results: Results, chosen: pd.DataFrame) -> Results:
    """The results of the chosen runs alone, which are read again at every step and keep their labels."""
    whole = read_results(chosen["run"].unique(), include_unfinished=True).checkpoints
    names = ["dataset", "algorithm", "family", "environments", "source_env"]
    frame = whole.drop(columns=names).merge(chosen[["run", "test_env", *names]])
    frame.attrs = results.checkpoints.attrs
    return replace(results, checkpoints=frame, _selected={})


def _prose(text: str) -> Markup:
    """What stands between backticks is set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
