"""`sweep launch`, `status` and `delete_incomplete`. Each returns its exit status."""

import os
import sys
import time
from contextlib import suppress
from typing import Any

from domainbed_sharp.catalogues import get_catalogue
from domainbed_sharp.errors import UserError, refuse, unknown, warn
from domainbed_sharp.records import revisions
from domainbed_sharp.records.folder import RunFolder
from domainbed_sharp.records.job import Job
from domainbed_sharp.records.locks import Busy
from domainbed_sharp.records.manifest import Manifest, titled_args
from domainbed_sharp.records.warnings import show
from domainbed_sharp.sweep.limits import check_plain_size
from domainbed_sharp.sweep.spec import Spec, checked
from domainbed_sharp.sweep.state import STOPPED, State, Sweep, has_job_name
from domainbed_sharp.sweep.status import result_warnings, status_lines, summary

LAUNCHERS = ("local", "dummy", "multi_gpu", "slurm")


def plan(spec: Spec, flags: Spec, need_data: bool) -> tuple[Spec, list[Job]]:
    """The checked spec with the flags laid over it, and its jobs. Refuses with every mistake at once."""
    strict, text = bool(spec), flags.get("hparams_text")
    spec, problems = checked(spec)
    flags, flag_problems = checked({key: value for key, value in flags.items() if key != "hparams_text"})
    tables = {name: spec[name] | flags[name] for name in ("hook", "slurm", "dataset", "algorithm")}
    spec = spec | flags | tables | {"file": spec, "flags": flags, "hparams_text": text}
    spec |= {name: os.path.expanduser(spec[name]) for name in ("output_dir", "data_dir") if name in spec}
    problems += flag_problems
    if "output_dir" not in spec:
        problems.append("Say where the runs go with --output_dir.")
    check_plain_size(spec)
    try:
        catalogue: Any = get_catalogue(spec.get("engine", "domainbed"))
    except UserError as error:
        refuse([*problems, str(error)], "Cannot run this sweep")
    from domainbed_sharp.sweep.existing_runs import continued, existing_runs
    from domainbed_sharp.sweep.jobs import expand

    launcher = spec.setdefault("command_launcher", "local")
    if launcher not in LAUNCHERS and launcher not in catalogue.launchers():
        problems.append(unknown("launcher", launcher, [*LAUNCHERS, *catalogue.launchers()]))
    # For other launchers the data may be on the nodes alone.
    here = launcher in ("local", "multi_gpu") or (launcher != "dummy" and os.path.exists(spec.get("data_dir", "")))
    jobs, found = expand(spec, catalogue, need_data and here, strict)
    refuse(problems + found, "Cannot run this sweep")
    sweep = Sweep(spec["output_dir"])
    spec["existing"] = existing_runs(sweep)
    return spec, continued(jobs, sweep, spec["existing"], catalogue)


def launch(spec: Spec, flags: Spec, confirmed: bool, strict: bool = False) -> int:
    launched = time.time()
    spec, jobs = plan(spec, flags, need_data=True)
    from domainbed_sharp.sweep import launchers, networks, outdated, preflight, slurm

    sweep, launcher = Sweep(spec["output_dir"]), spec["command_launcher"]
    catalogue: Any = get_catalogue(jobs[0].execution.engine)
    if spec.get("data_dir") and os.path.exists(spec["data_dir"]):
        with revisions.under(jobs[0].execution.revision):
            outdated.check_same_data(jobs, spec["existing"], catalogue, sweep.root)
    states = sweep.states([job.folder for job in jobs])
    print(summary(states), *preflight.job_lines(jobs), sep="\n", file=sys.stderr)
    pending = {job.folder.path: state for job, state in zip(jobs, states, strict=True) if not state.queued}
    pending = {path: state for path, state in pending.items() if state.name in ("waiting", "unknown", *STOPPED)}
    todo = [job for job in jobs if job.folder.path in pending]
    for advice in networks.try_networks(todo, catalogue):
        print(advice, file=sys.stderr)
    show(found := preflight.launch_warnings(jobs, todo, spec["existing"], catalogue, sweep.root))
    if strict and found:
        print("Nothing was launched, because of --strict.", file=sys.stderr)
        return 1
    if launcher == "dummy":
        for job in todo:
            print(launchers.command(job, catalogue.checkout))
        return 0
    failures = 0
    if todo:
        if launcher == "slurm":
            slurm.check_available()
        slots = (launchers.gpu_slots if launcher == "multi_gpu" else launchers.local_slots)(todo, spec.get("jobs"))
        aside = [RunFolder(path) for path, state in pending.items() if state.name == "unknown"]
        if aside:
            warn(
                f"{len(aside)} unfinished folders are plain DomainBed's, and their jobs may still be queued or "
                f"running elsewhere. Launching moves them to {sweep.private / 'aside'} and runs them afresh."
            )
        if not confirmed and not _confirm(f"Launch {len(todo)} jobs?"):
            return 0
        _register(sweep, jobs, aside)
        if launcher == "slurm":
            count = slurm.submit(todo, sweep, spec["slurm"], catalogue.checkout)
            print(f"Queued {count} jobs. Follow them with `dbsharp sweep status`.", file=sys.stderr)
            return 0
        if launcher in LAUNCHERS:
            failures = launchers.run_in_pool(todo, slots, launched)
        else:
            catalogue.launchers()[launcher]([launchers.command(job, catalogue.checkout) for job in todo])
    elif _surplus(sweep, sweep.manifest(), jobs):
        _register(sweep, jobs, [])
    named, every = _whole_folder(sweep)
    if todo or len(every) != len(states):
        print(summary(every), file=sys.stderr)
    show(later := [each for each in result_warnings(sweep.root) if each.kind not in {w.kind for w in found}])
    mine = {job.folder.path for job in jobs}
    failed = any(state.name == "failed" for folder, state in zip(named, every, strict=True) if folder.path in mine)
    return int(failures > 0 or failed or (strict and bool(later)))


def _surplus(sweep: Sweep, manifest: Manifest, jobs: list[Job]) -> list[str]:
    """The jobs of trials that an earlier launch asked for and this one does not, if they never started."""
    last = {(job.given["dataset"], job.given["algorithm"]): job.given["trial_seed"] for job in jobs}
    titled = {name: args for name, title in manifest.jobs.items() if (args := titled_args(title))}
    beyond = [
        n for n, a in titled.items() if a["trial_seed"] > last.get((a["dataset"], a["algorithm"]), a["trial_seed"])
    ]
    states = sweep.states([RunFolder(sweep.root / name) for name in beyond]) if beyond else []
    return [name for name, state in zip(beyond, states, strict=True) if state.name == "waiting" and not state.queued]


def _register(sweep: Sweep, jobs: list[Job], aside: list[RunFolder]) -> None:
    from domainbed_sharp.sweep.existing_runs import check_same_execution

    with sweep.editing() as manifest:
        execution = jobs[0].execution
        check_same_execution(manifest.executed, execution, sweep.root)
        manifest.engine, manifest.fast = execution.engine, execution.fast
        manifest.execution = execution.settled()
        manifest.data_dirs = list(dict.fromkeys([*manifest.data_dirs, jobs[0].args["data_dir"]]))
        for name in _surplus(sweep, manifest, jobs):
            del manifest.jobs[name]
        manifest.jobs |= {job.folder.path.name: str(job) for job in jobs}
        # Looked at again, since another launcher may have taken them while we asked.
        for folder, state in zip(aside, sweep.states(aside), strict=True):
            if state.name == "unknown":
                sweep.move_aside(folder)


def _whole_folder(sweep: Sweep) -> tuple[dict[RunFolder, str], list[State]]:
    titles = {run.path.name: "" for run in sweep.runs() if run.path != sweep.root} | sweep.manifest().jobs
    named = {RunFolder(sweep.root / name): title for name, title in titles.items()}
    return named, sweep.states(list(named))


def _survey(spec: Spec, flags: Spec) -> tuple[Sweep, dict[RunFolder, str], list[State]]:
    """The jobs that the arguments describe, or with a folder alone all that it holds."""
    if spec or {"datasets", "algorithms"} & set(flags):
        spec, jobs = plan(spec, flags, need_data=False)
        sweep, named = Sweep(spec["output_dir"]), {job.folder: str(job) for job in jobs}
        return sweep, named, sweep.states(list(named))
    sweep = Sweep(os.path.expanduser(flags.get("output_dir", "")))
    if "output_dir" not in flags or not sweep.root.is_dir():
        raise UserError(f"--output_dir must be the folder of a sweep, not {flags.get('output_dir')}.")
    return sweep, *_whole_folder(sweep)


def status(spec: Spec, flags: Spec, strict: bool = False) -> int:
    sweep, named, states = _survey(spec, flags)
    found = result_warnings(sweep.root)
    print(*status_lines(named, states), *(f"Warning: {each}" for each in found), sep="\n")
    doubtful = bool(found) or any(state.name != "done" for state in states)
    return int(any(state.name in STOPPED for state in states) or (strict and doubtful))


def delete_incomplete(spec: Spec, flags: Spec, confirmed: bool) -> int:
    sweep, named, states = _survey(spec, flags)
    launched = sweep.manifest().jobs
    doomed = {
        folder: state
        for folder, state in zip(named, states, strict=True)
        if state.name in ("failed", "interrupted", "unknown") and not folder.is_trained()
        if has_job_name(folder) or folder.path.name in launched
    }
    print(summary(states), file=sys.stderr)
    for folder, state in doomed.items():
        print(f"{state.name:7} {folder.path}  {named[folder]}".rstrip(), flush=True)
    if any(state.name == "unknown" for state in doomed.values()):
        warn("The unknown folders are plain DomainBed's: their jobs may still be queued or running elsewhere.")
    if doomed and (confirmed or _confirm(f"Delete these {len(doomed)} unfinished runs?")):
        for folder in doomed:
            with suppress(Busy):
                folder.delete()
        print(f"Deleted {sum(not folder.path.exists() for folder in doomed)} unfinished runs.")
    return 0


def _confirm(question: str) -> bool:
    print(f"{question} (y/n) ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise UserError("There is no terminal to confirm on. Add --skip_confirmation.")
    return answer.strip().lower().startswith("y")
