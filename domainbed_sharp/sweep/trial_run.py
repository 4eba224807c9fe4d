"""The tiny real runs of `dbsharp doctor`."""

import io
import math
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.utils.data import TensorDataset

from domainbed_sharp.data import RotatedMNIST5k
from domainbed_sharp.errors import UserError, describe
from domainbed_sharp.records.execution import Execution
from domainbed_sharp.records.job import Job
from domainbed_sharp.results.frame import read_results
from domainbed_sharp.sweep.runner import train


class FewDigits(RotatedMNIST5k):
    N_STEPS, CHECKPOINT_FREQ, ENVIRONMENTS = 3, 2, ("0", "15", "30")

    def __init__(self, root: str | None, test_envs: Sequence[int], hparams: Mapping[str, Any]) -> None:
        super().__init__(root, test_envs, hparams)
        self.datasets = [TensorDataset(*environment[:200]) for environment in self.datasets]


def what_fails(catalogue: Any, algorithm: str, fast: bool) -> str | None:
    """Why `algorithm` does not train through the checkout's script with sharpness, bounds and a table; or None."""
    given: dict[str, Any] = {"dataset": FewDigits.__name__, "algorithm": algorithm, "test_envs": [0]}
    if "--hparams" in catalogue.script_flags:
        given["hparams"] = '{"backbone": "mlp", "batch_size": 8}'
    quiet = io.StringIO()
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(catalogue.datasets, {FewDigits.__name__: FewDigits}),
            catalogue.building({}, pretrained=False),
            redirect_stdout(quiet),
            redirect_stderr(quiet),
        ):
            train(Job(given | {"output_dir": folder, "data_dir": folder}, Execution(fast=fast, loop="script")))
            last = read_results(folder).checkpoints.iloc[-1]
    except Exception as error:
        return _explained(error, catalogue.checkout.root)
    if math.isnan(last.get("binomial", math.nan)):
        return f"It trained, but got no bounds: {last['reason']}"
    if math.isnan(last["relative_flatness"]):
        return f"It trained and got the bounds that need only logits, but no sharpness: {last['reason']}"
    return None


def _explained(error: Exception, root: Path) -> str:
    if isinstance(error, UserError):
        return describe(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).is_relative_to(root)]
    where = f"\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return (
        f"{describe(error).splitlines()[0]}{where}\n  If the checkout fails there without the plugin too, mend "
        "that line, or "
        "install the versions that it was written for. Otherwise see the seams in docs/domainbed.md."
    )
