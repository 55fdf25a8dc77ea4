"""The models on this machine, judged by their configs and headers as loading would judge them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from samebits.adapters.reading import open_base
from samebits.chat.templates.jinja import find_templates
from samebits.checkpoint import hub_cache
from samebits.checkpoint.config import Config
from samebits.checkpoint.finder import Finder, spelling_for_hub
from samebits.checkpoint.gguf import names, vocabulary
from samebits.checkpoint.gguf.pairing import Pairing
from samebits.checkpoint.gguf.projector import TextModel
from samebits.checkpoint.gguf.source import GgufSource
from samebits.checkpoint.hub import NOT_DOWNLOADED
from samebits.checkpoint.hub_cache import CachedRepository
from samebits.checkpoint.ollama import store as ollama
from samebits.checkpoint.ollama.source import OllamaSource
from samebits.checkpoint.pipeline import Task, read_pipeline
from samebits.checkpoint.source import ADAPTER, CONFIG, Source
from samebits.checkpoint.tensor_files import index
from samebits.errors import CheckpointError, SamebitsError
from samebits.families import GGUF, find_architecture, is_encoder
from samebits.layers.tiling import open_tiler


@dataclass(frozen=True)
class StoredModel:
    name: str  # as it is typed
    store: Literal["hub", "ollama"]
    bytes: int
    revision: str | None = None  # if it is not `main`
    task: Task | None = None
    takes_images: bool = False
    base: str | None = None  # of an adapter
    runs: bool = False
    is_partial: bool = False  # files are still to be downloaded
    problem: str | None = None  # why it does not run
    limits: Sequence[str] = ()  # what it runs without


def stored_models(download_dir: str | None = None) -> list[StoredModel]:
    finder = Finder(GGUF, download_dir, is_offline=True)
    cached = hub_cache.repositories(hub_cache.root(download_dir))
    found = [model for repository in cached for model in _of_repository(repository, finder)]
    for manifest in ollama.manifests():
        model = StoredModel(manifest.name, "ollama", 0)
        model = _or_refused(model, partial(_sized, manifest=manifest))
        opened = partial(OllamaSource, model.name, manifest, GGUF)
        found.append(model if model.problem else _judged(model, opened, finder))
    return sorted(found, key=lambda model: model.name.lower())


def _sized(model: StoredModel, manifest: ollama.Manifest) -> StoredModel:
    return replace(model, bytes=hub_cache.size_of(layer.file for layer in manifest.layers()))


def _of_repository(repository: CachedRepository, finder: Finder) -> Iterator[StoredModel]:
    files, snapshots = repository.files(), repository.snapshots()
    models = repository.gguf_models()

    def entry(name: str, paths: Sequence[Path], own: Sequence[Path]) -> StoredModel:
        holding = (r for r, top in snapshots.items() if any(p.is_relative_to(top) for p in own))
        revision = next(holding, "main")
        model = StoredModel(
            spelling_for_hub(name),
            "hub",
            hub_cache.size_of(paths),
            None if revision == "main" else revision,
        )
        folder = snapshots.get(revision, repository.folder / "snapshots" / revision)
        return _judged(model, partial(_open_cached, model, folder, finder), finder)

    in_gguf: set[Path] = set()
    for gguf in models:
        own, towers = repository.files_of(gguf), names.projectors_among(files.values(), gguf)
        paths = [*own, *(path for path, name in files.items() if name in towers)]
        in_gguf.update(paths)
        yield entry(f"{repository.name}:{names.tag_of(gguf, models)}", paths, own)
    weights = [path for path, name in files.items() if name.endswith(".safetensors")]
    if weights or not (models or repository.is_empty()):
        taken = {path.resolve() for path in in_gguf if path.exists()}
        rest = [p for p in repository.contents() if not (taken and p.resolve() in taken)]
        yield entry(repository.name, rest, weights or list(files))


def _open_cached(model: StoredModel, snapshot: Path, finder: Finder) -> Source:
    """What the files that are here refuse counts first, so that nobody pulls the rest in vain."""
    here = Source(model.name, snapshot)
    if ":" not in model.name and not here.find(ADAPTER):
        if here.obtain(CONFIG):
            find_architecture(Config(here.read_json(CONFIG), CONFIG), generates=False)
        elif here.find("*"):
            raise CheckpointError(f"{model.name} has no {CONFIG} and no GGUF model here")
        if here.find("pytorch_model*.bin") and not here.has_safetensors():
            raise CheckpointError(f"{model.name} has only pickled weights here")
    if "/" not in model.name:
        raise CheckpointError(f"{model.name} is stored under a name that lacks its owner")
    return finder.model(model.name, model.revision)


def _judged(model: StoredModel, opened: Callable[[], Source], finder: Finder) -> StoredModel:
    def judge(model: StoredModel) -> StoredModel:
        if not (source := opened()).is_adapter():
            return _described(model, source)
        base = str(source.read_json(ADAPTER).get("base_model_name_or_path"))
        return _or_refused(replace(model, base=base), partial(on_its_base, source))

    def on_its_base(adapter: Source, model: StoredModel) -> StoredModel:
        base = open_base(adapter, finder)
        index(adapter.adapter_file())
        return replace(_described(model, base), limits=())  # it may bring its own template

    return _or_refused(model, judge)


def _or_refused(model: StoredModel, judge: Callable[[StoredModel], StoredModel]) -> StoredModel:
    try:
        return judge(model)
    except SamebitsError as error:
        return replace(model, problem=str(error), is_partial=error.code == NOT_DOWNLOADED)
    except Exception as error:  # other programs write these files, and one must not hide the rest
        return replace(model, problem=f"it cannot be read: {error}")


def _described(model: StoredModel, source: Source) -> StoredModel:
    config = Config(source.read_json(CONFIG), CONFIG)
    pipeline = read_pipeline(source, config, is_encoder(config))
    architecture = find_architecture(config, pipeline is None or pipeline.answers is not None)
    source.open_tensors()  # which reads only their headers
    if pipeline:
        for stage in pipeline.dense:
            source.stage_file(stage.file)
        return replace(model, runs=True, task=pipeline.task)
    if isinstance(source, GgufSource):
        vocabulary.known_kind(source.keys, GGUF.splittings)
    limits, takes_images = [], False
    try:
        if isinstance(source, GgufSource):
            takes_images = _pairs(source, config)
        else:
            takes_images = open_tiler(architecture.tiler, source, config, {}) is not None
    except CheckpointError:
        if architecture.tiler and not architecture.tiler.optional:
            raise
        limits += ["images"] * source.is_gguf
    has_template = find_templates(source, source.read_json("tokenizer_config.json"), takes_images)
    if isinstance(source, OllamaSource):
        limits += ["a Jinja template"] * source.has_only_go_template
        limits += [f"its {name}" for name in source.unapplied]
    limits += ["a chat template"] * (not has_template)
    return replace(model, runs=True, task="generate", takes_images=takes_images, limits=limits)


def _pairs(source: GgufSource, config: Config) -> bool:
    """False if no projector lies with it."""
    if not (source.own_projector or source.projector_names()):
        return False
    text = TextModel(source.keys, dict(config.values), source.keys.items("tokenizer.ggml.tokens"))
    pairing = Pairing(source, text, GGUF.projectors)
    pairing.fit(source.peek(pairing.find()))
    return True
