"""Downloading what loading would, in the same order, and with the same refusals."""

from samebits.adapters.reading import open_base
from samebits.checkpoint import hub_cache
from samebits.checkpoint.finder import Finder
from samebits.errors import CheckpointError
from samebits.families import GGUF
from samebits.runtime.model import Model
from samebits.settings import EngineSettings
from samebits.util import progress


def pull_model(name: str, settings: EngineSettings, must_fit: bool = True) -> Model:
    """Gives the model, or an adapter's base, which is not started."""
    finder = Finder(GGUF, settings.download_dir)
    source = finder.model(name, settings.revision)
    base = open_base(source, finder) if (is_adapter := source.is_adapter()) else source
    if is_adapter:
        progress.note(f"it is an adapter, whose base is {base.name}")
    if not must_fit:  # making the model would check the size first
        base.fetch_configs(checks_tokenizer=settings.tokenizer is None)
    model = Model(base, settings, None)
    if model.mmproj.failed_to_download:
        raise CheckpointError(f"{name} is not all here, since {model.why_no_images}")
    if is_adapter:
        source.adapter_file()
        model.languages.of_adapter(source)
    if must_fit and base.formats_to_fetch() is not None:
        model.weigh()
    else:
        model.fetch_weights()
    for cached in hub_cache.repositories(hub_cache.root(settings.download_dir)):
        if cached.name in (source.repository, base.repository):
            cached.drop_leftovers()
    return model
