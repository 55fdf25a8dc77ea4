"""A checkpoint, loaded and running. The variants of the base model and its adapters share it."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

from samebits.adapters.new_weights import Pairs, own_copies
from samebits.adapters.overlay import Overlay, file_state
from samebits.adapters.version import WeightsVersion
from samebits.checkpoint.config import Config
from samebits.checkpoint.fingerprint import hash_array, hash_content, hash_weights
from samebits.checkpoint.pipeline import Pipeline, Task, read_pipeline
from samebits.checkpoint.quantisers import is_quantised_with
from samebits.checkpoint.source import CONFIG, GENERATION, Source
from samebits.checkpoint.tensor_files import TensorFiles
from samebits.device import is_portable
from samebits.device.sharing import Device, Share
from samebits.engine.core import Engine
from samebits.engine.limits import Limits
from samebits.engine.loop import EngineLoop
from samebits.engine.requests.results import ResultMaker
from samebits.errors import CapacityError, CheckpointError
from samebits.families import find_architecture, generation_config, is_encoder
from samebits.layers.decoder import Decoder
from samebits.layers.readout import Readout, logit_gap, saved_dense
from samebits.layers.tiling import Tiler, open_tiler
from samebits.layers.weights import Weights
from samebits.runtime.draft_source import DraftSource
from samebits.runtime.languages import Languages
from samebits.runtime.mmproj import Mmproj, WithTower
from samebits.runtime.weight_cache import cached
from samebits.settings import EngineSettings
from samebits.util.validation import field_error

T = TypeVar("T")


class Model:
    """Making one refuses what can be refused without the weights. `start` fetches them."""

    def __init__(self, source: Source, settings: EngineSettings, seed: int | None) -> None:
        """With a `seed`, a request that has none gets one made from it and from its prompt."""
        self.source, self.settings, self.seed = source, settings, seed
        given = settings.device
        self._device = (
            given if isinstance(given, Device) else Device(given, threads=settings.threads)
        )
        self._makes_int8 = settings.quantization == "int8"
        self._drafter: DraftSource | None = None
        self.mmproj = Mmproj(settings)
        if not source.has_configs:  # they come with the weights, which must be known to fit
            # Until then, only a name tells if they are quantised.
            with contextlib.closing(self._open_share()) as share, self._downloading(share):
                source.fetch_configs(checks_tokenizer=settings.tokenizer is None)
        self.config = Config(source.read_json(CONFIG), CONFIG)
        self.pipeline = pipeline = read_pipeline(source, self.config, is_encoder(self.config))
        self.generation = (
            Config({}, GENERATION) if pipeline else generation_config(source, self.config)
        )
        self._has_head = pipeline is None or pipeline.answers is not None
        self.architecture = find_architecture(self.config, self._has_head)
        self.text_config = self.architecture.text_config(self.config)
        _check_stored_method(self.config, settings)
        self.max_model_len = _context_limit(self.architecture.context(self.text_config), settings)
        image_settings = {} if source.is_gguf else settings.mm_processor_kwargs or {}
        self._why_no_tiler = ""  # if its architecture takes images
        try:
            self._tiler = open_tiler(self.architecture.tiler, source, self.config, image_settings)
        except CheckpointError as error:
            self._do_without_images(error)
        self.languages = Languages(
            source, settings, self.architecture, bool(pipeline and pipeline.lowers)
        )
        self.mmproj.open(source, self.languages.base.tokenizer)
        if pipeline and not settings.max_model_len:  # the length that it was trained on
            stated = pipeline.max_length or self.languages.base.tokenizer.settings.get(
                "model_max_length"
            )
            if isinstance(stated, int) and stated > 0:
                self.max_model_len = min(self.max_model_len, stated)
        if settings.draft_model is not None:
            if pipeline:
                raise field_error("draft_model", f"is of no use to a model to {pipeline.task}")
            tokenizer = self.languages.base.tokenizer
            self._drafter = DraftSource(settings.draft_model, settings, tokenizer)

    @property
    def task(self) -> Task:
        return self.pipeline.task if self.pipeline else "generate"

    @property
    def draft_source(self) -> Source | None:
        return self._drafter.source if self._drafter else None

    @property
    def tiler(self) -> Tiler | None:
        return self.mmproj.whole.tiler if self.mmproj.whole else self._tiler

    @property
    def why_no_images(self) -> str:
        return self._why_no_tiler or self.mmproj.why_absent

    def start(self, most_bytes: int | None = None) -> None:
        """`most_bytes` is what other models leave it, which must not decide if it takes images."""
        self._with_or_without_tower(partial(self._start, most_bytes), most_bytes is None)

    def _with_or_without_tower(self, work: Callable[[], T], has_all_memory: bool = True) -> T:
        try:
            return work()
        except (CapacityError, CheckpointError) as error:
            is_lasting = has_all_memory or isinstance(error, CheckpointError)
            if not (is_lasting and self.mmproj.give_up(error)):
                raise
        return work()  # out here, where the error no longer holds what was loaded

    def weigh(self) -> int:
        """The weights' size in memory. They are fetched, once they are known to fit."""
        return self._with_or_without_tower(self._weigh)

    def _weigh(self) -> int:
        with contextlib.closing(self._open_share()) as share, self._downloading(share):
            self.fetch_weights()
            return share.weight_bytes

    def fetch_weights(self) -> None:
        self._weight_files()
        for source in filter(None, [self.source, self.draft_source]):
            source.open_tensors()  # which finds a file that is cut short

    def _start(self, most_bytes: int | None) -> None:
        share = self._open_share(most_bytes)
        try:
            self.engine = self._load(share)
        except BaseException:
            share.close()
            raise
        self.fingerprint_parts = {
            "config": hash_content([self.config.values, self.generation.values]),
            "image_settings": hash_content(self.tiler and self.tiler.identity),
            **({"mmproj": self.mmproj.whole.digest} if self.mmproj.whole else {}),
            "dtype": "float32" if self.settings.full_precision else "auto",
            "max_model_len": str(self.max_model_len),
            **({"quantization": "int8"} if self._makes_int8 else {}),
            **({"logprobs_mode": "processed"} if self.settings.reports_processed else {}),
            **({"pipeline": hash_content(asdict(self.pipeline))} if self.pipeline else {}),
            **share.backend.identity,
        }
        self.results, self.request_ids = ResultMaker(), map(str, itertools.count())
        self.loop = EngineLoop(self.engine, self.results)
        # It also runs when this model is collected, and at exit.
        self.close = weakref.finalize(self, self.loop.close)

    def _load(self, share: Share) -> Engine:
        source, settings, whole = self.source, self.settings, self.mmproj.whole
        with self._downloading(share):
            files = self._weight_files()
        loaded: Model | WithTower = whole or self
        states = {file: file_state(file) for file in loaded.source.weight_files()}
        tensors = Overlay(loaded.source.open_tensors(), states)
        weights = Weights(
            tensors, share.backend, self._makes_int8, settings.full_precision, self._has_head
        )
        load, config = loaded.architecture.load, loaded.config
        if pipeline := self.pipeline:
            load = partial(_with_readout, load, pipeline, source.folder)
        digest = of_all = hash_weights(files)
        if whole:
            files, of_all = [*files, whole.file], digest + whole.digest
        most = settings.weight_cache_bytes
        with cached(weights, files, of_all, config, most, share.has_neighbours) as weights:
            version = WeightsVersion(load, config, weights, {"": digest}, settings.max_loras)
        if self.tiler and version.decoder.vision is None:
            cause = "the checkpoint lacks the weights of its image tower or projector"
            self._do_without_images(CheckpointError(cause))
        drafter = None
        if self._drafter:
            drafter = self._drafter.load(share, version.decoder, self.max_model_len)
        share.cache_bytes = drafter.limits.cache_bytes(drafter.model) if drafter else 0
        limits = Limits.choose(settings, version.decoder, self.max_model_len, share.free_memory())
        share.cache_bytes += limits.cache_bytes(version.decoder) + limits.image_bytes
        return Engine(version, limits, share, draft_model=drafter)

    def _weight_files(self) -> list[Path]:
        source, stages = self.source, self.pipeline.dense if self.pipeline else ()
        return [*source.weight_files(), *(source.stage_file(each.file) for each in stages)]

    def _do_without_images(self, cause: CheckpointError) -> None:
        kind = self.architecture.tiler
        if self.settings.mm_processor_kwargs or not (kind and kind.optional):
            raise cause
        self._tiler, self._why_no_tiler = None, str(cause)

    def load_weights(self, pairs: Pairs) -> None:
        engine = self.engine
        new = engine.version.matcher.new_weights(own_copies(pairs))
        with ThreadPoolExecutor() as pool:
            hashes = dict(zip(new, pool.map(hash_array, new.values()), strict=True))

        def update() -> None:
            engine.use(engine.version.updated(new, hashes))
            engine.model.backend.synchronize()  # which frees the replaced matrices

        updated = self.loop.when_idle(update)
        try:
            updated.result()
        finally:  # after Ctrl-C, the weights must not change behind the caller's back
            if not updated.cancel():
                wait([updated])

    def _downloading(self, share: Share) -> contextlib.AbstractContextManager[None]:
        if not share.is_cpu or (formats := self.source.formats_to_fetch()) is None:
            return contextlib.nullcontext()
        from samebits.device.cpu.ahead import compiling_meanwhile

        return compiling_meanwhile(["Q8_0"] if self._makes_int8 else formats)

    def _open_share(self, most_bytes: int | None = None) -> Share:
        source, int8 = self.source, self._makes_int8
        portable = is_portable(self.settings, int8 or source.is_quantised())
        main = self.mmproj.whole.source if self.mmproj.whole else source
        sources = [main, self._drafter.source] if self._drafter else [main]
        try:
            return self._device.open(
                self.settings,
                lambda halved: sum(s.weight_bytes(halved=halved, int8=int8) for s in sources),
                portable,
                most_bytes,
            )
        except CapacityError as error:
            raise CapacityError(f"{source.name}: {error}") from None


def _check_stored_method(config: Config, settings: EngineSettings) -> None:
    method = settings.quantization
    if method is not None and method != "int8" and not is_quantised_with(config, method):
        advice = "Leave it out, or use 'int8', the one method that is applied while loading"
        problem = f"is {method!r}, but the checkpoint is not stored that way. {advice}"
        raise field_error("quantization", problem)


def _with_readout(
    load: Callable[[Config, Weights], Decoder],
    pipeline: Pipeline,
    folder: Path,
    config: Config,
    weights: Weights,
) -> Decoder:
    model = load(config, weights)
    if pipeline.answers:
        model.readout = Readout(
            ["lasttoken"], [logit_gap(model.backend, model.logits, *pipeline.answers)]
        )
    elif pipeline.modes:
        stages, width = [], len(pipeline.modes) * model.shape.width
        for stage in pipeline.dense:
            if stage.inputs != width:
                raise CheckpointError(f"{stage.file} takes {stage.inputs} values, but gets {width}")
            own = Weights(TensorFiles([folder / stage.file]), weights.backend)
            stages.append(saved_dense(stage, own))
            width = stage.outputs
        model.readout = Readout(pipeline.modes, stages)
    else:
        model.readout = model.load_classifier(config, weights, len(pipeline.labels))
    return model


def _context_limit(limit: int, settings: EngineSettings) -> int:
    if (settings.max_model_len or 0) > limit:
        problem = f"is {settings.max_model_len}, but the model's limit is {limit}"
        raise field_error("max_model_len", problem)
    return settings.max_model_len or limit
