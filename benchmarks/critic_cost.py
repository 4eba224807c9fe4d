"""The seconds that `disagreement` takes with 1,000 classes and a ResNet-50's 2,048 features, on one thread.

python benchmarks/critic_cost.py
"""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from domainbed_sharp import bounds

rng = np.random.default_rng(0)
means = rng.standard_normal((1000, 2048), np.float32) / 9


def sample(signal):
    labels = rng.integers(1000, size=10_000)
    features = signal * means[labels] + rng.standard_normal((10_000, 2048), np.float32)
    return features @ means.T, labels, features


train, holdout, target = sample(1), sample(1), sample(0.7)
features = {"train_features": train[2], "holdout_features": holdout[2], "target_features": target[2]}
print(f"The target error is {(target[0].argmax(1) != target[1]).mean():.3f}.")
for name, given in (("With features", features), ("On logits alone", {})):
    with threadpool_limits(1):
        began = time.monotonic()
        value = bounds.disagreement(train[0], *holdout[:2], target[0], **given).value
    print(f"{name}: {value:.3f} in {time.monotonic() - began:.1f} s")
