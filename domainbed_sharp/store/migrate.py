"""The one place that knows what earlier releases wrote. Each function gives a file's contents in today's form.

The files themselves stay as they are.
"""

import json
import re
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from domainbed_sharp.errors import UserError
from domainbed_sharp.job.corrections import CORRECTIONS, LATEST, OldRun
from domainbed_sharp.job.search import point_of
from domainbed_sharp.job.settings import HookSettings
from domainbed_sharp.job.typed import parse_hparams
from domainbed_sharp.store.files import Row, read_json, read_rows
from domainbed_sharp.store.quantities import BOUND, CLEAN, Quantity

# Up to release 0.3.0, "Sharpness" was a measure of the head, and the default tables had more bounds.
_REDECLARED: dict[str, Row] = {
    "relative_flatness": {"title": "Relative flatness", "role": "further", "of_head": True},
    "kappa": {"title": "Head's κ", "role": "further", "of_head": True},
    "calibrated_flatness": {"title": "Calibrated relative flatness", "of_head": True},
    "robust_tight": {"title": "Bound"},
    **{name: {"role": "further"} for name in ("binomial", "robust", "disagreement")},
}
# The folders of releases 0.1.0 and 0.2.0 declare nothing. What is added later has no place here.
UNDECLARED = {
    "relative_flatness": Quantity("Relative flatness", meaning="the relative flatness of the last layer", of_head=True),
    "kappa": Quantity("Head's κ", of_head=True),
    "loss": Quantity("Loss"),
    "entropy": Quantity("Entropy", better="neither"),
    "margin": Quantity("Margin", better="higher"),
    "top_class_share": Quantity("Top class share", better="neither", role="check"),
    "calibration_error": Quantity("Calibration error", "%", split="target"),
    **dict.fromkeys(["hessian_trace", "hessian_top_eigenvalue"], Quantity(min_samples=128)),
    "robust_tight": replace(BOUND, title="Bound", role="main"),
    **dict.fromkeys(["binomial", "robust", "robust_sharpness", "worst_source", "disagreement", "atc"], BOUND),
    **dict.fromkeys(["zhao", "pac_bayes", "rsc"], BOUND),
}
_FIRST_CRITIC = (
    "It is the bound of release 0.1.0, which can fall below the error with two or three classes, or with hundreds. "
    "`dbsharp measure --overwrite` replaces it."
)


def description(stored: Row, args: Row | None, folder: Path) -> Row:
    """Bring run.json up to date. `args` are those of a run that we trained or combined."""
    stored = stored | {"execution": (execution := _execution(stored))}
    with suppress(UserError, KeyError, TypeError, AttributeError):  # a damaged file, which its reader reports
        if args and (revision := stored.get("revision") or execution["revision"]) < LATEST:
            protocol = stored.get("protocol") or {}
            has_more = args["dataset"] == "Manifest" or protocol.get("own_splits")
            rows = read_rows(path, lambda _: None) if has_more and (path := folder / "sharpness.jsonl").exists() else []
            stored["protocol"] = protocol | {"no_out_split": _without_out_split(rows)}
            stored["execution"] = execution | {"uncorrected": (lacking := _uncorrected(stored, args, revision, rows))}
            if {"quick_gelu", "activation"} & {*lacking} and (frozen := _hparams(args).get("frozen_features")):
                quick = revision == 3 and frozen.endswith(".openai")
                stored["network"] = (stored.get("network") or {}) | {"quick_gelu": quick}
    with suppress(UserError, KeyError, TypeError, AttributeError):
        if stored.get("code") and not stored.get("inputs") and stored.get("domainbed_modified") is not False:
            stored["domainbed_commit"] = f"{stored.get('domainbed_commit')}+{stored['code']}"  # 0.2.0's, of its text
        declared = stored.get("quantities") or {}
        stored["quantities"] = {n: each | _REDECLARED.get(n.removesuffix(CLEAN), {}) for n, each in declared.items()}
        for name, each in stored["quantities"].items() if args and "adaptive_trace" not in declared else ():
            if "measure_params" in each.get("settings", {}) and (more := _once_spanned(name, _hparams(args or {}))):
                each["settings"] = each["settings"] | {"measure_params": [*each["settings"]["measure_params"], *more]}
        if args and "fixed_head" not in stored:
            stored["fixed_head"] = bool(stored.get("untrained")) or _hparams(args).get("head") == "fixed_text"
        if args and "averager" not in stored and args["algorithm"].split("+")[-1] in ("SWA", "SWAD"):
            stored["averager"] = {"first_step": None}
    return stored


def _once_spanned(name: str, hparams: Row) -> list[str]:
    """What a measure on request spanned up to release 0.3.0 in the place of today's weights."""
    factors = ["*.lora_?"] if str(hparams.get("tune")).startswith("lora") else []
    scales_by_weight = name.startswith(("adaptive_", "normalised_"))
    return [*factors, "the text head's mean row"] if scales_by_weight and hparams.get("head") == "text" else factors


def undeclared_measure(name: str, hook: HookSettings) -> Quantity:
    """Those releases took any unknown measure for a sharpness."""
    known = UNDECLARED.get(name) or Quantity()
    return known.under(hook.of_sample()) if name in hook.measures else known


def bound(row: Row, hook: HookSettings) -> Row:
    """Bring a row of bounds.jsonl up to date."""
    name = row.get("bound")
    if "settings" not in row:  # release 0.1.0
        row = row | {"settings": hook.of_partition() if name in ("robust", "robust_sharpness") else {}}
    if not isinstance(row["settings"], dict) or row["settings"].get("version", 1) != 1:
        return row
    if name == "robust_tight" and isinstance(row.get("terms"), dict):  # they have today's names, and another meaning
        return row | {"terms": dict.fromkeys(row["terms"])}
    return row | {"flag": row.get("flag") or _FIRST_CRITIC} if name == "disagreement" else row


def diverged(stated: bool | None, reason: str) -> bool:
    """Whether a row of sharpness.jsonl is of a diverged model. Release 0.1.0 said so only in the reason."""
    return reason.startswith("The model diverged") if stated is None else stated


def algorithm(recorded: str) -> tuple[str, str]:
    """The algorithm that a record names, and how its runs were combined. No other key of the record says so.

    >>> algorithm("ERM [greedy soup]"), algorithm("CORAL+SWAD")
    (('ERM', 'greedy soup'), ('CORAL+SWAD', ''))
    """
    name, _, method = recorded.partition(" [")
    return name, method.removesuffix("]")


def launched(stored: Row) -> Row:
    """Bring sweep.json up to date. Up to release 0.3.0 it had a line of text for each job."""
    lines = stored.get("jobs")
    runs = {name: title for name in lines if (title := _title(lines[name]))} if isinstance(lines, dict) else {}
    return {"runs": runs} | stored | ({"execution": _execution(stored)} if stored.get("engine") else {})


def _title(line: object) -> Row | None:
    pattern = r"(\S+) (\S+) test_envs=(\[\d+(?:, \d+)*\]) hparams_seed=(\d+) trial_seed=(\d+)(?: (.*))?"
    if not (found := re.fullmatch(pattern, str(line), re.DOTALL)):
        return None
    numbers = dict(zip(("test_envs", "hparams_seed", "trial_seed"), map(json.loads, found.group(3, 4, 5)), strict=True))
    return {"dataset": found[1], "algorithm": found[2], **numbers, "hparams": found[6]}


def _execution(stored: Row) -> Any:
    """Release 0.1.0 recorded only the engine and --fast, and so does a measured run of plain DomainBed."""
    if stored.get("execution") is not None:
        return stored["execution"]
    engine, fast = stored.get("engine") or "domainbed", stored.get("fast") or False
    own_loaders, loop = fast or engine == "standalone", "native" if engine == "standalone" else "script"
    return {"engine": engine, "fast": fast, "loop": loop, "revision": 1, "data_path": int(bool(own_loaders))}


def _hparams(args: Row) -> Row:
    typed = parse_hparams(args.get("hparams"))
    return point_of(typed, args.get("hparams_seed", 0)) | typed


def _without_out_split(sharpness: list[Row]) -> list[int]:
    inner, outer = ({row["env"] for row in sharpness if row.get("split") == split} for split in ("in", "out"))
    return sorted(inner - outer)


def _uncorrected(stored: Row, args: Row, revision: int, sharpness: list[Row]) -> list[str]:
    groups = not sharpness or any(row.get("worst_group_accuracy") is not None for row in sharpness)
    run = OldRun(
        args["dataset"], algorithm(args["algorithm"])[0].split("+"), _hparams(args), args.get("steps"), stored, groups
    )
    return [name for name, each in CORRECTIONS.items() if revision < each.revision and each.touches(run)]


def predicted(folder: Path) -> dict[str, list[int]]:
    """The checksums of what `predict` wrote. Up to release 0.3.0 it kept two, and the rest is known by a sign."""
    found: dict[str, list[int]] = {}

    def vouch(name: str, sign: bytes = b"") -> None:
        if (folder / name).is_file() and sign in (content := (folder / name).read_bytes()):
            found[name] = [zlib.crc32(content)]

    with suppress(OSError, UserError, KeyError):
        summary = read_json(folder / "error.json")
        if {"format", "run", "bounds"} < summary.keys():
            found["predictions.csv"] = [summary["checksum"]]
            vouch("error.json")
            vouch("mistakes.html", b"<title>The mistakes of ")
    with suppress(OSError, UserError, KeyError):
        sample = read_json(folder / ".sample.json")
        classes = "".join(f"{name}\n" for name in sample["classes"]).encode(errors="replace")
        found |= {"to_label.csv": [sample["sheet"]], "classes.txt": [zlib.crc32(classes)]}
        vouch("to_label.html", b"<title>Label the sample</title>")
    return found
