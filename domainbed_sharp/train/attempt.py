"""One go at a job: what both train loops do in the same way, before their first step and after their last."""

import sys
import uuid
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from domainbed_sharp.algorithms.composite import Composite
from domainbed_sharp.algorithms.optimization import chosen_optimizer
from domainbed_sharp.data.fingerprints import class_names, data_fingerprint, environment_names
from domainbed_sharp.data.split_checks import SplitCheck, description_lines
from domainbed_sharp.data.splits import Split
from domainbed_sharp.data.transforms import expected_inputs
from domainbed_sharp.errors import UserError
from domainbed_sharp.hook.hook import Hook
from domainbed_sharp.hook.prefix_cache import cache_prefix, warn_of_pictures
from domainbed_sharp.hook.quantities import declared
from domainbed_sharp.hook.run import Key, Run
from domainbed_sharp.host.catalogue import Catalogue, default_device
from domainbed_sharp.host.idle import idle_hparams
from domainbed_sharp.host.pairings import check_built
from domainbed_sharp.job.config import RunConfig
from domainbed_sharp.job.execution import Execution
from domainbed_sharp.networks.arithmetic import Arithmetic, adopt
from domainbed_sharp.networks.factory import Networks
from domainbed_sharp.networks.sources import source_of
from domainbed_sharp.state.isolation import forked_generators
from domainbed_sharp.store import warnings
from domainbed_sharp.store.description import Network, Stage
from domainbed_sharp.store.files import Row
from domainbed_sharp.store.job import Job
from domainbed_sharp.store.schema import DENSE_FORMAT, FORMAT, SECOND_FORMAT
from domainbed_sharp.train.arithmetic import set_arithmetic
from domainbed_sharp.train.class_order import check_class_order
from domainbed_sharp.train.optimizers import fused_adam
from domainbed_sharp.train.progress import Clock, Display
from domainbed_sharp.train.shared_start import share_start
from domainbed_sharp.train.trackers import Trackers


class Attempt(ExitStack):
    """One attempt at a job. A loop calls `dataset`, `algorithm`, `prepare` and `begin`, trains, and calls `finish`.

    Afterwards `error` says why measuring failed, if it did.
    """

    def __init__(self, job: Job, catalogue: Catalogue) -> None:
        super().__init__()
        execution = replace(job.execution, loop=catalogue.loop(job), device=default_device())
        self.job = replace(job, execution=execution, protocol=catalogue.protocol(job))
        self.catalogue, self.folder = catalogue, job.folder
        self.error: str | None = None
        self.display = Display(self.folder)

    @property
    def execution(self) -> Execution:
        return self.job.execution

    def __enter__(self) -> "Attempt":
        algorithm, hparams = self.job.algorithm, self.catalogue.hparams(self.job)
        self._ours, recipe = self.catalogue.our_hparams(hparams, algorithm), self.catalogue.recipe(algorithm)
        self._kept = Network(commit=self.folder.read_description().network.commit)  # if it resumes
        self.networks = Networks(self._ours, kept=self._kept)
        self.enter_context(self.catalogue.building(hparams, algorithm=algorithm, networks=self.networks))
        home = sys.modules.get(self.catalogue.bases[self.catalogue.host_base(algorithm)].__module__, sys)
        # Where DomainBed's own algorithms use SGD, it is for an adversary.
        self._optimizers = self.enter_context(
            chosen_optimizer(self._ours.get("optimizer"), home, not recipe.traits.sgd_adversary)
        )
        self.enter_context(self.catalogue.explaining_faults(self.job.algorithm))
        self._arithmetic = self.enter_context(Arithmetic())
        self.enter_context(self.catalogue.adopting(adopt))
        if self.execution.fused_adam:
            self.enter_context(fused_adam())
        self.callback(self.display.close)
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()  # an earlier run of this process set them
        return self

    def _drawn_by(self, seed: int) -> AbstractContextManager[None]:
        return nullcontext() if seed == self.job.seeds.batches else forked_generators(seed)

    def dataset(self, config: RunConfig, hparams: Row) -> Any:
        with self._drawn_by(self.job.seeds.data):
            dataset = self.catalogue.make_dataset(config, hparams, self._kept)
        self.networks.classes = class_names(dataset)
        for sentence in expected_inputs(dataset) if self.networks.plan.is_from_elsewhere else ():
            print(sentence, file=sys.stderr)
        return dataset

    def algorithm(self, name: str, *signature: Any, **named: Any) -> Any:
        with self._drawn_by(self.job.seeds.weights):
            return self.catalogue.make_algorithm(name, *signature, **named).to(self.execution.device)

    def prepare(self, config: RunConfig, hparams: Row, algorithm: Any, dataset: Any, splits: dict[Key, Split]) -> Run:
        """Attach the hook. Nothing is written yet, so a saved state can still be refused.

        `config` is the job as its loop has it: a fork's train.py may have defaults and flags of its own.
        """
        for (env, name), split in splits.items():
            if not len(split):
                raise UserError(
                    f"The {name}-split of environment {env} is empty. Add data, or change --holdout_fraction."
                )
        execution = replace(self.execution, in_memory=all(split.in_memory for split in splits.values()))
        whole = tuple(env for env, name in splits if name == "in" and (env, "out") not in splits)
        settled: Row = {"execution": execution, "protocol": replace(self.job.protocol, no_out_split=whole)}
        self.job, config = replace(self.job, **settled), replace(config, **settled)
        self._notes = (check := SplitCheck(dataset, splits, config)).notes
        print(*description_lines(config.dataset, [check]), sep="\n", file=sys.stderr)
        for warning in check.warnings:
            warnings.give(warning.kind, warning.cause, warning.mend)
        recipe, (n_steps, checkpoint_freq) = self.catalogue.recipe(self.job.algorithm), config.schedule(dataset)
        run = Run(config, hparams, recipe, algorithm, dataset, splits, n_steps)
        run.from_elsewhere = self.networks.plan.is_from_elsewhere
        if self.job.protocol.pooled and not recipe.traits.known:
            cause = f"Each step draws other domains, so {recipe.base} must not know a domain by its place among them."
            warnings.give("pooled", cause, "If it keeps something for each domain, its results here are wrong.")
        check_built(self.catalogue, self.networks, self._ours, self.job.algorithm, run.n_domains)
        if self._ours.get("optimizer") and not self._optimizers:
            raise UserError(
                f"optimizer replaces torch's Adam, AdamW or SGD, and {recipe.base} builds none. Leave it out."
            )
        if self.networks.plan.head == "own":
            check_class_order(run)
        self.hook, self.sources, self.data = Hook(run, self.folder), run.sources(), data_fingerprint(dataset)
        self.inputs = self.catalogue.inputs(self.job, hparams, self.execution.loop == "script")
        sweep = self.folder.path.resolve().parent
        self._cached = cache_prefix(run)
        self._start = share_start(run, self.data, sweep) if self.execution.shared_start else None
        set_arithmetic(self._arithmetic, run, self.sources)
        if isinstance(algorithm, Composite):
            algorithm.attach(self.sources)
        self.clock = Clock(n_steps, checkpoint_freq)
        return run

    def begin(self, first_unrecorded: int = 0) -> None:
        run = self.hook.run
        before = self.folder.read_description()
        tracker_id = before.tracker_id or (uuid.uuid4().hex if self.job.log else None)
        if not run.config.skip_model_save:
            self.networks.keep_base(self.folder.path.resolve().parent)
        bypassed = bool(first_unrecorded) and before.network.bypassed
        self._cached &= not bypassed
        source, shape = self.networks.source, tuple(getattr(run.dataset, "original", run.dataset).input_shape)
        fetched = source_of(self._ours.get("frozen_features"), self._kept) or source
        dense = run.recipe.averager and self.networks.plan.tune.startswith("lora")
        self.folder.advance(
            Stage.TRAINING,
            format=DENSE_FORMAT if dense else SECOND_FORMAT if self.networks.frozen.tensors else FORMAT,
            network=Network(
                self.catalogue.network_name(self._ours, shape),
                source.configuration() if source else None,
                self._cached,
                bypassed,
                fetched.commit() if fetched else None,
            ),
            protocol=self.job.protocol,
            untrained=run.recipe.is_untrained,
            idle=self._idle(),
            execution=self.execution,
            hook=self.job.settings,
            quantities=declared(self.job.settings, protocol=self.job.protocol),
            seeds=self.job.seeds._asdict(),
            start=before.start or self._start,
            environments=environment_names(run.dataset),
            classes=class_names(run.dataset),
            data=self.data,
            notes=self._notes,
            inputs=self.inputs | before.inputs,  # those of the first attempt, if it resumes
            tracker_id=tracker_id,
        )
        self.trackers = self.enter_context(Trackers(self.job, run.hparams, tracker_id, first_unrecorded))
        self.clock.start()
        self.display.open(self.clock)

    def _idle(self) -> dict[str, str]:
        """The idle hyper-parameters that a launch can tell, and those that show once the network is built."""
        found, typed = idle_hparams(self.catalogue, self.job), self.job.typed
        if typed.get("backbone") and self.networks.plan.backbone and not self.networks.n_featurizers:
            found["backbone"] = "the algorithm builds its network itself"
        if typed.get("freeze_bn") and not any(
            isinstance(each, _BatchNorm) for each in self.hook.run.algorithm.modules()
        ):
            found["freeze_bn"] = "the network has no BatchNorm"
        return found

    def recorded(self, record: Row, sharpness: list[Row]) -> None:
        """A checkpoint's record is in results.jsonl."""
        if self._cached and self.networks.frozen.met_pictures:
            self._cached = False
            self.folder.describe(network=replace(self.folder.read_description().network, cached=False, bypassed=True))
            warn_of_pictures(self.hook.run.recipe.base)
        self.clock.evaluated()
        self.display.record(record, self.hook.run.source_envs)
        self.trackers.record(record, sharpness)

    def finish(self) -> None:
        """Measure, once model.pkl is saved. After this only `done` is left to write."""
        self.display.close()
        algorithm = self.hook.run.algorithm.to(self.execution.device)  # a fork may have saved it from the CPU
        averager = algorithm.summary() if isinstance(algorithm, Composite) else {}
        self.folder.advance(Stage.MEASURING, selected_step=self.hook.save_best(), averager=averager or None)
        self.trackers.bounds(self.hook.measure())
        self.error = self.hook.state.error
        self.folder.advance(Stage.MEASURING if self.error else Stage.COMPLETE, self.error)
