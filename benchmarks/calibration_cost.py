"""The share of a run's CPU time that `calibrated_flatness` and its temperature take, on one thread.

python benchmarks/calibration_cost.py FLAGS_OF_TRAIN...
"""

import sys
import time

import torch

from domainbed_sharp.hook import evaluation
from domainbed_sharp.scripts.main import run

spent = []


def timed(function):
    def call(*args):
        start = time.process_time()
        try:
            return function(*args)
        finally:
            spent.append(time.process_time() - start)

    return call


torch.set_num_threads(1)
evaluation.calibrated, evaluation.fitted_temperature = map(
    timed, (evaluation.calibrated, evaluation.fitted_temperature)
)
began = time.process_time()
assert run(["train", *sys.argv[1:]]) == 0
whole = time.process_time() - began
print(f"Calibration takes {sum(spent):.3f} s of {whole:.1f} s, which is {sum(spent) / whole:.2%}.")
