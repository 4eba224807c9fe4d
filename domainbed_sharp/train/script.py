"""Running the checkout's train.py, with its seams wrapped for the length of the run."""

import gc
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from domainbed_sharp.catalogues.domainbed.host import import_host
from domainbed_sharp.data.splits import Split
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.hook import Hook
from domainbed_sharp.hook.run import Key
from domainbed_sharp.records import files
from domainbed_sharp.records.files import Row
from domainbed_sharp.state.patching import patched
from domainbed_sharp.train.attempt import Attempt
from domainbed_sharp.train.script_loaders import EvalLoader, TrainLoader, train_batches


class ScriptLoop:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._job = attempt, attempt.job
        self._catalogue: Any = attempt.catalogue
        self._checkout = checkout = attempt.catalogue.checkout
        self._hook: Hook | None = None
        self._keys: dict[EvalLoader, Key] = {}
        self._unreported: list[Row] | None = None  # the sharpness of a record that the script is writing
        self._records_read = 0  # bytes
        self._variables: dict[str, Any] = {
            "__name__": "__main__",
            "__package__": "domainbed.scripts",
            "__file__": str(checkout.train_script),
            "open": self._open,
        }

    def run(self) -> None:
        path = self._checkout.train_script
        try:
            with self._seams(), _restored_streams():
                exec(compile(self._catalogue.script_source, path, "exec"), self._variables)
        except SystemExit as stop:
            if stop.code and "args" not in self._variables:
                flags = " ".join(self._job.fork_flags)
                raise UserError(f"{path} refused its arguments ({flags}). See `dbsharp train --help`.") from None
            if stop.code:
                raise RuntimeError(f"train.py exited with status {stop.code}.") from None
        finally:
            # Ends the loaders' worker processes.
            self._variables.clear()
            self._keys.clear()
            self._hook = None
            gc.collect()
        if not self._job.folder.done.exists():
            raise _misfit("run folder", "train.py ended without writing `done`")

    @contextmanager
    def _seams(self) -> Iterator[None]:
        host, catalogue = partial(import_host, self._checkout), self._catalogue
        misc, loaders, registry = host("lib.misc"), host("lib.fast_data_loader"), host("hparams_registry")
        name = self._job.args["dataset"]
        batches = partial(train_batches, loaders.InfiniteDataLoader, self._attempt.execution)
        seams = [
            (sys, "argv", [str(self._checkout.train_script), *self._job.script_flags()]),
            (sys, "dont_write_bytecode", True),
            (registry, "default_hparams", partial(catalogue.registry_hparams, seed=None)),
            (registry, "random_hparams", catalogue.registry_hparams),
            (host("datasets"), name, partial(self._make_dataset, host("datasets"), name)),
            (host("algorithms"), "get_algorithm_class", lambda name: partial(self._make_algorithm, name)),
            (loaders, "InfiniteDataLoader", partial(TrainLoader, batches, self._notice_progress)),
            (loaders, "FastDataLoader", partial(EvalLoader, loaders.FastDataLoader, self._attempt)),
            (misc, "accuracy", partial(self._accuracy, misc.accuracy)),
        ]
        if self._attempt.execution.own_loaders:
            seams.append((misc, "make_weights_for_balanced_classes", self._class_weights))
        with ExitStack() as stack:
            for seam in seams:
                stack.enter_context(patched(*seam))
            yield

    def _class_weights(self, examples: Any) -> Any:
        return self._catalogue.class_weights(Split(examples, execution=self._attempt.execution))

    def _make_dataset(self, module: Any, name: str, root: str, test_envs: list[int], hparams: Any) -> Any:
        # The class needs its own name back: DomainBed writes super(RotatedMNIST, self).
        with patched(module, name, self._catalogue.dataset_class(name)):
            args = {"dataset": name, "data_dir": root, "test_envs": test_envs}
            return self._attempt.dataset(args, hparams)

    def _make_algorithm(self, name: str, input_shape: Any, n_classes: int, n_domains: int, hparams: Any) -> Any:
        attempt, args, dataset = self._attempt, vars(self._variable("args")), self._variable("dataset")
        algorithm = attempt.algorithm(name, input_shape, n_classes, n_domains, hparams)
        self._keys = self._loader_keys(dataset, args)
        splits = {key: loader.split for loader, key in self._keys.items()}
        run = attempt.prepare(args, hparams, algorithm, dataset, splits)
        for loader in self._keys if attempt.execution.own_loaders else ():
            loader.batch_size = run.eval_batch_size
        self._hook = attempt.hook
        attempt.begin()
        return algorithm

    def _notice_progress(self, stepped: bool = False) -> None:
        """Pass on the step that the script is at, and the record that it has written meanwhile."""
        attempt, step = self._attempt, self._variables.get("step")
        if self._unreported is not None:
            with attempt.folder.results.open("rb") as file:
                file.seek(self._records_read)
                line, self._records_read = file.readline(), file.seek(0, os.SEEK_END)
            sharpness, self._unreported = self._unreported, None
            with suppress(ValueError, KeyError):  # a fork may write other records, which are then not shown
                attempt.recorded(files.parse_object(line.decode()), sharpness)
        if self._hook and isinstance(step, int) and step + stepped > attempt.clock.done:
            attempt.display.step(step + stepped, {})

    def _loader_keys(self, dataset: Any, args: dict[str, Any]) -> dict[EvalLoader, Key]:
        uda_envs = [env for env, split in self._catalogue.split_examples(dataset, args) if split == "uda"]
        keys = {}
        for name, loader in zip(self._variable("eval_loader_names"), self._variable("eval_loaders"), strict=True):
            match = re.fullmatch(r"env(\d+)_(in|out|uda)", name)
            if match and isinstance(loader, EvalLoader):
                keys[loader] = (uda_envs[int(match[1])] if match[2] == "uda" else int(match[1]), match[2])
        if not {(env, split) for env in range(len(dataset)) for split in ("in", "out")} <= set(keys.values()):
            raise _misfit("data loaders", "there is not a FastDataLoader for each in-split and out-split")
        return keys

    def _variable(self, name: str) -> Any:
        if name not in self._variables:
            raise _misfit("run variables", f"train.py has not set `{name}` where DomainBed's has")
        return self._variables[name]

    def _accuracy(self, original: Any, network: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        hook = self._hook
        if hook is None or network is not hook.run.algorithm or loader not in self._keys:
            return original(network, loader, *args, **kwargs)
        self._notice_progress(stepped=True)
        self._attempt.display.make_room()
        return hook.state.evaluation.watch(
            self._keys[loader],
            self._variable("step"),
            loader.positioned(),
            lambda model, batches: original(model, batches, *args, **kwargs),
        )

    def _open(self, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """A record is about to be appended, or `done` about to appear."""
        name = os.path.basename(str(path)) if mode[0] in "aw" else None
        if name == "results.jsonl":
            if self._hook is None or len(self._hook.state.evaluation.readouts) < len(self._keys):
                raise _misfit("evaluation", "a record was written before misc.accuracy saw every split")
            self._unreported = self._hook.checkpoint(self._variable("step"))
        elif name == "done" and self._hook is not None:
            self._notice_progress()
            self._attempt.finish()
        return open(path, mode, *args, **kwargs)


def _misfit(seam: str, why: str) -> UserError:
    return UserError(f"The seam '{seam}' of this DomainBed does not fit: {why}. See docs/domainbed.md.")


@contextmanager
def _restored_streams() -> Iterator[None]:
    """train.py replaces both streams with ones that also write out.txt and err.txt, and leaves them so."""
    before = sys.stdout, sys.stderr
    try:
        yield
    except Exception:
        if sys.stderr is not before[1] and hasattr(sys.stderr, "file"):
            with suppress(OSError):
                traceback.print_exc(file=sys.stderr.file)
        raise
    finally:
        for stream, original in zip((sys.stdout, sys.stderr), before, strict=True):
            if stream is not original and hasattr(stream, "file"):
                with suppress(OSError):
                    stream.file.close()
        sys.stdout, sys.stderr = before
