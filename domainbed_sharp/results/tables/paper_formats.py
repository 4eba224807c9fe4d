"""A table for a paper as LaTeX, Markdown or CSV."""

import re
from collections.abc import Callable
from itertools import groupby

from domainbed_sharp.results.grouping.labels import AVERAGE
from domainbed_sharp.results.tables.formats import as_csv, latex, markdown
from domainbed_sharp.results.tables.paper_table import Entry, Line, PaperTable

BOLD = " The best value of each column is bold."
PUBLISHED = "Published"
COLUMN_CHARACTERS = 70  # in a row, beyond which a column's width makes the type too small


def rendered(table: PaperTable, form: str, label: str | None, wide: bool) -> str:
    if form == "csv":
        return as_csv(table.records())
    return _as_markdown(table) if form == "markdown" else _as_latex(table, label, wide)


def is_crowded(table: PaperTable) -> bool:
    widths = (
        len(line.label) + sum(len(e.value) + 0.7 * len(e.spread) + 2.5 for e in line.entries) for line in table.lines
    )
    return max(widths) > COLUMN_CHARACTERS


def _caption(table: PaperTable) -> str:
    return table.caption + BOLD * any(entry.best for line in table.lines for entry in line.entries)


def _row(
    table: PaperTable,
    line: Line,
    text: Callable[[str], str],
    marks: Callable[[list[str]], str],
    entry: Callable[[Entry], str],
) -> list[str]:
    trial = [] if table.lines[0].trial is None else ["" if line.trial is None else str(line.trial)]
    return [text(line.label) + marks(line.marks), *trial, *(entry(each) + marks(each.marks) for each in line.entries)]


def _as_markdown(table: PaperTable) -> str:
    def marks(letters: list[str]) -> str:
        return f"<sup>{','.join(letters)}</sup>" * bool(letters)

    def entry(each: Entry) -> str:
        return (f"**{each.value}**" if each.best else each.value or "–") + f" ± {each.spread}" * bool(each.spread)

    header = ["Algorithm", *["Trial"] * (table.lines[0].trial is not None)]
    for metric, own in groupby(table.columns, lambda column: column.metric):
        title, letters = table.headings[metric]
        first, *others = (markdown(column.name) for column in own)
        header += [f"{markdown(title)}{marks(letters)}" + f": {first}" * (bool(others) or first != AVERAGE), *others]
    rows = [header, [":--", *["--:"] * (len(header) - 1)]]
    for published, block in groupby(table.lines, lambda line: line.published):
        rows += [[f"*{PUBLISHED}*", *[""] * (len(header) - 1)]] if published else []
        rows += [_row(table, line, markdown, marks, entry) for line in block]
    notes = [f"\n{marks([mark])} {markdown(text)}" for text, mark in table.footnotes.items()]
    return "\n".join([markdown(_caption(table)), "", *(f"| {' | '.join(row)} |" for row in rows), *notes]) + "\n"


def _marks(letters: list[str]) -> str:
    return rf"\textsuperscript{{{','.join(letters)}}}" * bool(letters)


def _number(text: str) -> str:
    mantissa, _, power = text.partition("e")
    return mantissa.replace("-", "$-$") + (rf"$\cdot$10\textsuperscript{{{_number(power)}}}" if power else "")


def _latex_entry(entry: Entry) -> str:
    value = rf"\textbf{{{_number(entry.value)}}}" if entry.best else _number(entry.value) or "--"
    return value + rf"{{\scriptsize$\pm${_number(entry.spread)}}}" * bool(entry.spread)


def _latex_header(table: PaperTable, leading: list[str]) -> list[str]:
    titles, names, rules = [""] * len(leading), list(leading), []
    for metric, group in groupby(table.columns, lambda column: column.metric):
        own, (title, letters) = [column.name for column in group], table.headings[metric]
        arrow = {1: r"\,$\uparrow$", -1: r"\,$\downarrow$", 0: ""}[table.quantities[metric].sign]
        if own == [AVERAGE]:  # its title takes both lines, so that the column stays narrow
            above, _, below = title.rpartition(" ")
            titles, names = [*titles, latex(above)], [*names, f"{latex(below)}{arrow}{_marks(letters)}"]
            continue
        titles.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{latex(title)}{arrow}{_marks(letters)}}}")
        rules.append(rf"\cmidrule(lr){{{len(names) + 1}-{len(names) + len(own)}}}")
        names += map(latex, own)
    return [" & ".join(titles) + r" \\", *[" ".join(rules)] * bool(rules), " & ".join(names) + r" \\"]


def _as_latex(table: PaperTable, label: str | None, wide: bool) -> str:
    kind, leading = "table*" if wide else "table", ["Algorithm", *["Trial"] * (table.lines[0].trial is not None)]
    label = re.sub(r"[^A-Za-z0-9:._+-]+", "-", label or f"tab:{table.name}")
    body = []
    for (_, published), block in groupby(table.lines, lambda line: (line.trial, line.published)):
        body += [r"\midrule", rf"\textit{{{PUBLISHED}}} \\"] if published else [r"\midrule"]
        body += [" & ".join(_row(table, line, latex, _marks, _latex_entry)) + r" \\" for line in block]
    notes = [f"{_marks([mark])}{latex(text)}" for text, mark in table.footnotes.items()]
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a table that is too wide shrinks to fit.",
            rf"\begin{{{kind}}}[t]",
            r"\centering",
            rf"\caption{{{latex(_caption(table))}}}",
            rf"\label{{{label}}}",
            r"\smallskip\small\setlength{\tabcolsep}{3pt}",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(leading) - 1 + len(table.columns))}}}",
            r"\toprule",
            *_latex_header(table, leading),
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            *[r"\par\smallskip\footnotesize\raggedright"] * bool(notes),
            *(rf"{note}\par" for note in notes),
            rf"\end{{{kind}}}",
            "",
        ]
    )
