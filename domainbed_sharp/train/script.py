"""Running the checkout's train.py, with its seams wrapped for the length of the run."""

import gc
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.data.splits import Split
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.hook import Hook
from domainbed_sharp.hook.run import Key
from domainbed_sharp.host.domainbed.catalogue import staying_on
from domainbed_sharp.host.domainbed.host import import_host
from domainbed_sharp.host.domainbed.script_text import compiled_for
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.state.patching import patched
from domainbed_sharp.store.files import Row
from domainbed_sharp.train.attempt import Attempt
from domainbed_sharp.train.script_loaders import EvalLoader, TrainLoader, train_batches
from domainbed_sharp.values import parse_object


class ScriptLoop:
    """A checkpoint is a step at which `misc.accuracy` has seen every split."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._job = attempt, attempt.job
        self._catalogue: Any = attempt.catalogue
        self._path = attempt.catalogue.checkout.train_script
        self._hook: Hook | None = None
        self._finished = False
        self._keys: dict[EvalLoader, Key] = {}
        self._evaluated: int | None = None  # the step that the hook's evaluation is of
        self._closed: int | None = None  # the step of the last checkpoint
        self._unreported: list[Row] | None = None  # the sharpness of a record that the script is writing
        self._records_read = 0  # bytes
        self._globals: dict[str, Any] = {
            "__name__": "__main__",
            "__package__": "domainbed.scripts",
            "__file__": str(self._path),
            "open": partial(self._open, open),
            "isinstance": _isinstance,
        }

    def run(self) -> None:
        catalogue = self._catalogue
        code = compiled_for(catalogue.script_source, self._path, catalogue.host_base(self._job.algorithm))
        try:
            with self._seams(), _restored_streams():
                try:
                    exec(code, self._globals)
                except SystemExit as stop:
                    self._check_exit(stop)
                self._finish()
        finally:
            # Ends the loaders' worker processes.
            self._globals.clear()
            self._keys.clear()
            gc.collect()
        if not self._job.folder.done.exists():
            self._job.folder.mark_done()

    def _check_exit(self, stop: SystemExit) -> None:
        if stop.code == 2 and self._hook is None:  # argparse's
            flags = " ".join(self._job.fork_flags)
            raise UserError(f"{self._path} refused its arguments ({flags}). See `dbsharp train --help`.") from None
        if stop.code:
            raise RuntimeError(f"train.py exited with status {stop.code}.") from None

    @contextmanager
    def _seams(self) -> Iterator[None]:
        catalogue = self._catalogue
        host = partial(import_host, catalogue.checkout)
        misc, loaders, registry = host("lib.misc"), host("lib.fast_data_loader"), host("hparams_registry")
        name, open_path = self._job.dataset, Path.open
        batches = partial(train_batches, loaders.InfiniteDataLoader, self._attempt.execution)
        seams = [
            (
                sys,
                "argv",
                [str(self._path), *self._job.script_flags(catalogue.script_flags)],
            ),
            (sys, "dont_write_bytecode", True),
            (Path, "open", lambda *args, **kwargs: self._open(open_path, *args, **kwargs)),
            (registry, "default_hparams", partial(catalogue.drawn_hparams, self._job, seed=None)),
            (registry, "random_hparams", partial(catalogue.drawn_hparams, self._job)),
            (host("datasets"), name, partial(self._make_dataset, host("datasets"), name)),
            (
                host("algorithms"),
                "get_algorithm_class",
                partial(self._algorithm_class, host("algorithms").get_algorithm_class),
            ),
            (loaders, "InfiniteDataLoader", partial(TrainLoader, batches, self._notice_progress)),
            (loaders, "FastDataLoader", partial(EvalLoader, loaders.FastDataLoader, self._attempt)),
            (
                misc,
                "accuracy",
                partial(self._accuracy, partial(_evaluated_on, self._attempt.execution.device, misc.accuracy)),
            ),
        ]
        if self._attempt.execution.own_loaders:
            seams.append((misc, "make_weights_for_balanced_classes", self._class_weights))
        with ExitStack() as stack:
            for seam in seams:
                stack.enter_context(patched(*seam))
            yield

    def _variable(self, name: str, needed: bool = True) -> Any:
        """The variable as the innermost function of train.py that has it sees it, or else as the module does."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals is self._globals and name in frame.f_locals:
                return frame.f_locals[name]
        if needed and name not in self._globals:
            raise _misfit("run variables", f"train.py has not set `{name}` where DomainBed's has")
        return self._globals.get(name)

    def _class_weights(self, examples: Any) -> Any:
        return self._catalogue.class_weights(Split(examples, execution=self._attempt.execution))

    def _make_dataset(self, module: Any, name: str, root: str, test_envs: list[int], hparams: Any) -> Any:
        # The class needs its own name back: DomainBed writes super(RotatedMNIST, self).
        with patched(module, name, self._catalogue.dataset_class(name)):
            self._dataset = self._attempt.dataset(self._job.with_(data_dir=root, test_envs=test_envs), hparams)
        return self._dataset

    def _algorithm_class(self, original: Callable, name: str) -> Any:
        """A script may also build helpers, such as a teacher. The hook is for the one that it was asked to train."""
        ours = self._hook is None and name == self._job.algorithm
        return partial(self._make_algorithm, name) if ours else original(self._catalogue.host_base(name))

    def _make_algorithm(self, name: str, *signature: Any, **named: Any) -> Any:
        attempt, algorithm = self._attempt, self._attempt.algorithm(name, *signature, **named)
        if self._hook is not None:
            return algorithm
        config = self._job.with_args(vars(self._variable("args")))
        self._keys = self._loader_keys(config)
        splits = {key: loader.split for loader, key in self._keys.items()}
        run = attempt.prepare(config, self._variable("hparams"), algorithm, self._dataset, splits)
        for loader in self._keys if attempt.execution.own_loaders else ():
            loader.batch_size = run.eval_batch_size
        self._hook = attempt.hook
        attempt.begin()
        return algorithm

    def _loader_keys(self, config: RunConfig) -> dict[EvalLoader, Key]:
        uda_envs = [env for env, split in self._catalogue.split_examples(self._dataset, config) if split == "uda"]
        keys = {}
        for name, loader in zip(self._variable("eval_loader_names"), self._variable("eval_loaders"), strict=True):
            match = re.fullmatch(r"env(\d+)_(in|out|uda)", name)
            if match and isinstance(loader, EvalLoader):
                keys[loader] = (uda_envs[int(match[1])] if match[2] == "uda" else int(match[1]), match[2])
        if not {(env, split) for env in range(len(self._dataset)) for split in ("in", "out")} <= set(keys.values()):
            raise _misfit("data loaders", "there is not a FastDataLoader for each in-split and out-split")
        return keys

    def _notice_progress(self, stepped: bool = False) -> None:
        """Pass on the step that the script is at, and the record that it has written meanwhile."""
        attempt, step, results = self._attempt, self._variable("step", needed=False), self._attempt.folder.results
        if self._hook and self._closed is None and results.exists():
            raise _misfit("evaluation", "a record was written before misc.accuracy saw the algorithm on every split")
        if self._unreported is not None and results.exists():
            with results.open("rb") as file:
                file.seek(self._records_read)
                line, self._records_read = file.readline(), file.seek(0, os.SEEK_END)
            sharpness, self._unreported = self._unreported, None
            with suppress(ValueError, KeyError):  # a fork may write other records, which are then not shown
                attempt.recorded(parse_object(line.decode()), sharpness)
        if self._hook and isinstance(step, int) and step + stepped > attempt.clock.done:
            attempt.display.step(step + stepped, {})

    def _accuracy(self, original: Any, network: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        hook = self._hook
        if hook is None or network is not hook.run.algorithm or loader not in self._keys:
            return original(network, loader, *args, **kwargs)
        if (step := self._variable("step")) == self._closed:
            return original(network, loader, *args, **kwargs)
        self._notice_progress(stepped=True)
        self._attempt.display.make_room()
        if step != self._evaluated:
            self._evaluated = step
            hook.state.evaluation.readouts.clear()
        evaluation = hook.state.evaluation
        accuracy = evaluation.watch(
            self._keys[loader],
            step,
            loader.positioned(),
            lambda model, batches: original(model, batches, *args, **kwargs),
        )
        if len(evaluation.readouts) == len(self._keys):
            self._unreported, self._closed = hook.checkpoint(step), step
        return accuracy

    def _open(self, original: Callable, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Our files are completed just before `done` appears."""
        if mode[0] in "awx" and os.path.basename(str(path)) == "done":
            self._finish()
        return original(path, mode, *args, **kwargs)

    def _finish(self) -> None:
        if self._hook is None:
            raise _misfit("algorithm lookup", "train.py ended without building its algorithm through it")
        if not self._finished:
            self._finished = True
            self._notice_progress()
            if self._closed is None or not self._job.folder.results.exists():
                raise _misfit("run folder", "train.py ended without a record in --output_dir/results.jsonl")
            self._attempt.finish()


def _evaluated_on(device: Any, accuracy: Callable, *args: Any, **kwargs: Any) -> Any:
    with staying_on(device):
        return accuracy(*args, **kwargs)


def _isinstance(value: Any, kinds: Any) -> bool:
    """For the script, a composite is also an instance of its base's class."""
    return isinstance(value, kinds) or (isinstance(value, Composite) and isinstance(value.base, kinds))


def _misfit(seam: str, why: str) -> UserError:
    return UserError(f"The seam '{seam}' of this DomainBed does not fit: {why}. See docs/reference/domainbed.md.")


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
