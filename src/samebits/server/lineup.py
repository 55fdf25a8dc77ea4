"""Several models for one server: what the flags mean for each, and fetching them all."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samebits.checkpoint.finder import Finder, is_taken
from samebits.device.sharing import Device
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.families import GGUF
from samebits.runtime.pinned import PinnedModel
from samebits.runtime.variant import task_of
from samebits.server.resident import Resident, return_freed_memory
from samebits.server.rota import Rota
from samebits.server.settings import ServerSettings
from samebits.settings import NO_MMPROJ, EngineSettings

_DEFAULT_BUDGET = 0.75  # of the free memory. Tokenizers, activations and requests take more


class ServersDevice(Device):
    _budget_name = "--model-memory"

    def __init__(self, engine: EngineSettings, settings: ServerSettings) -> None:
        super().__init__(engine.device, threads=engine.threads, memory=settings.model_bytes)


@contextlib.contextmanager
def line_up(
    places: Sequence[str], engine: EngineSettings, settings: ServerSettings, seed: int | None
) -> Iterator[Rota]:
    """None is loaded. A name that cannot be found is refused. A model that is found, and cannot be
    run, keeps its place with a fault."""
    residents = [Resident(place) for place in places]
    _check_ids(residents)
    engine = replace(engine, device=(device := ServersDevice(engine, settings)))
    finder = Finder(GGUF, engine.download_dir)
    found = {place: finder.model(place) for place in places if not is_taken(place)}
    chosen = _subject_of_flags(places, engine, settings)
    no_mmproj = NO_MMPROJ if engine.mmproj == NO_MMPROJ else None
    plain = replace(engine, mmproj=no_mmproj, draft_model=None, mm_processor_kwargs=None)
    with contextlib.closing(device.open(engine, lambda _: 0, portable=False)) as share:
        budget = settings.model_bytes or int(_DEFAULT_BUDGET * share.free_memory())
    for resident in residents:
        place = resident.place
        try:
            source = found.pop(place, None) or finder.model(place)
            resident.pinned = PinnedModel(source, engine if place == chosen else plain, seed)
            resident.facts = resident.pinned.facts
        except Exception as error:
            if place == chosen:  # the fault may lie in a flag
                raise
            resident.fail_for_good(error)
    if not any(resident.pinned for resident in residents):
        raise CheckpointError("none of the models can be served")
    gc.collect(1)
    return_freed_memory()
    gc.freeze()  # streams pause for each later collection, which need not search the libraries
    try:
        with contextlib.closing(Rota(residents, device, budget)) as rota:
            yield rota
    finally:
        gc.unfreeze()


def _check_ids(residents: Sequence[Resident]) -> None:
    first_with: dict[str, Resident] = {}
    for resident in residents:
        if (first := first_with.setdefault(resident.name, resident)) is not resident:
            raise InvalidRequestError(
                f"{first.place} and {resident.place} would both have the id {resident.name!r}. "
                "Leave one out, or name it by a link that has another name"
            )


def _subject_of_flags(
    places: Sequence[str], engine: EngineSettings, settings: ServerSettings
) -> str | None:
    """Flags that are about one model that generates go to the only such model."""
    about_one = {
        "--served-model-name": settings.served_model_name,
        "--revision": engine.revision,
        "--tokenizer": engine.tokenizer,
    }
    about_a_generator = {
        "--chat-template": settings.chat_template,
        "--lora-modules": settings.lora_modules or None,
        "--draft-model": engine.draft_model,
        "--mmproj": None if engine.mmproj == NO_MMPROJ else engine.mmproj,
        "--mm-processor-kwargs": engine.mm_processor_kwargs or None,
    }
    if flag := next((flag for flag, value in about_one.items() if value is not None), None):
        raise InvalidRequestError(f"{flag} is about one model, but {len(places)} are to be served")
    if not (flag := next((f for f, value in about_a_generator.items() if value is not None), None)):
        return None
    generators = [place for place in places if task_of(place, engine) == "generate"]
    if len(generators) != 1:
        raise InvalidRequestError(
            f"{flag} is about one model that generates text, but of these "
            + (f"{len(generators)} do: {', '.join(generators)}" if generators else "none does")
        )
    return generators[0]
