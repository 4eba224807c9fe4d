"""The hook's life: start, a checkpoint after each evaluation, finish."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from domainbed_sharp.algorithms.composite import Composite, predictor_of
from domainbed_sharp.errors import describe
from domainbed_sharp.hook import weights
from domainbed_sharp.hook.bound_rows import bound_rows
from domainbed_sharp.hook.evaluation import Evaluation
from domainbed_sharp.hook.further import further_measures
from domainbed_sharp.hook.run import Run
from domainbed_sharp.measures.isolation import forked_generators
from domainbed_sharp.measures.measure import matching_parameters
from domainbed_sharp.records.files import Row
from domainbed_sharp.records.folder import RunFolder


@dataclass
class _Checkpoint:
    step: int
    evaluation: Evaluation
    state: dict[str, Any] | None = None


class Hook:
    """Feed each split to `evaluation`, then call `checkpoint`. Once model.pkl is saved, call `finish`.

    A fault in measuring never stops the training: it ends up as `error` in run.json.
    """

    def __init__(self, run: Run, folder: RunFolder, checkpoint_extras: dict[str, Any] | None = None) -> None:
        self.run = run
        self.evaluation = Evaluation(run)
        self._folder = folder
        self._extras = checkpoint_extras or {}
        self._n_checkpoints = 0
        self._best: _Checkpoint | None = None
        self._last: _Checkpoint | None = None
        self._error: str | None = None
        matching_parameters(predictor_of(run.algorithm), run.settings.measure_params)
        if isinstance(run.algorithm, Composite):
            run.algorithm.attach(run.sources())
        folder.describe(environments=environment_names(run.dataset))

    def checkpoint(self, step: int) -> None:
        current = _Checkpoint(step, self.evaluation)
        self.evaluation = Evaluation(self.run, current.evaluation)
        self._n_checkpoints += 1
        with self._guarded():
            best = self._best
            if best is None or current.evaluation.validation_accuracy() > best.evaluation.validation_accuracy():
                if self.run.settings.measures or not self.run.args["skip_model_save"]:
                    current.state = weights.copy_state(self.run.algorithm)
                self._best = current
            # Only the last step's readouts are needed again, and they can be large.
            self._last = current if step >= self.run.n_steps - 1 else None
            self._folder.append(self._folder.rows_file("sharpness"), current.evaluation.rows(step))
            if current.evaluation.failure:
                raise current.evaluation.failure

    def finish(self) -> None:
        folder, best = self._folder, self._best
        with self._guarded():
            if best and best.state and not self.run.args["skip_model_save"]:
                extras = self._extras | {"model_step": best.step}
                weights.save_checkpoint(folder.best_model, self.run.checkpoint(best.state) | extras)
        folder.describe(stage="measuring", selected_step=best and best.step)
        with self._guarded():
            if self._last is None:
                raise RuntimeError(f"The train loop did not evaluate its last step, {self.run.n_steps - 1}.")
            rows = [final_rows(self.run, self._last.evaluation, self._last.step, self._n_checkpoints)]
            if best and best is not self._last:
                if best.state and self.run.settings.measures:
                    weights.load_state(predictor_of(self.run.algorithm), best.state)
                rows.append(final_rows(self.run, best.evaluation, best.step, self._n_checkpoints))
            store(folder, rows)
        folder.describe(stage="measuring" if self._error else "complete", error=self._error)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with forked_generators():
                yield
        except Exception as error:
            if self._error is None:
                traceback.print_exc()
                self._error = describe(error)


def final_rows(run: Run, evaluation: Evaluation, step: int, n_checkpoints: int) -> tuple[list[Row], list[Row]]:
    """A step's rows of sharpness.jsonl and bounds.jsonl. Further measures need that step's weights loaded."""
    sharpness = [
        row | further_measures(run, row["env"]) if row["split"] == "in" else row for row in evaluation.rows(step)
    ]
    # The bounds' products are small: more threads would only spin, and change the rounding.
    with threadpool_limits(1, "blas"):
        return sharpness, list(bound_rows(run, evaluation.readouts, step, n_checkpoints))


def store(folder: RunFolder, steps: list[tuple[list[Row], list[Row]]], clean: bool = False) -> None:
    folder.store(folder.rows_file("sharpness", clean), [row for rows, _ in steps for row in rows])
    folder.store(folder.rows_file("bounds", clean), [row for _, rows in steps for row in rows])


def environment_names(dataset: Any) -> list[str]:
    names = list(getattr(dataset, "ENVIRONMENTS", None) or ())
    return [str(name) for name in (names if len(names) == len(dataset) else range(len(dataset)))]
