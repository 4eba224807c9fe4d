"""Imported only by the process that workers are forked from, so that none of them pays for these imports."""

import gc
import os
import signal
from contextlib import suppress

from domainbed_sharp.train.signals import STOP_SIGNALS

# A scheduler signals every process. This one must outlast its workers, since it reports how they ended.
for number in STOP_SIGNALS:
    signal.signal(number, signal.SIG_IGN)

gc.disable()
import sklearn.linear_model  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401

import domainbed_sharp.sweep.runner  # noqa: E402, F401
from domainbed_sharp.catalogues import get_catalogue  # noqa: E402
from domainbed_sharp.errors import UserError  # noqa: E402

if os.environ.get("DBSHARP_PRELOAD_CHECKOUT"):
    with suppress(UserError):  # each worker meets it again, and reports it
        get_catalogue("domainbed")
gc.freeze()
gc.enable()
