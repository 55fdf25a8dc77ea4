"""The checkpoint that `draft_model` names: refused if it cannot draft, and then loaded."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.checkpoint.config import Config
from samebits.checkpoint.finder import Finder
from samebits.checkpoint.fingerprint import hash_weights
from samebits.checkpoint.pipeline import read_pipeline
from samebits.checkpoint.source import CONFIG
from samebits.device.protocol import blocks_for
from samebits.device.sharing import Share
from samebits.engine.drafts.model import DraftModel
from samebits.engine.limits import Limits
from samebits.errors import CapacityError, CheckpointError
from samebits.families import GGUF, find_architecture, is_encoder
from samebits.layers.decoder import Decoder
from samebits.layers.weights import Weights
from samebits.runtime.weight_cache import cached
from samebits.settings import EngineSettings
from samebits.util.validation import brief

_MEMORY_SHARE = 0.25  # of what the main model's weights leave


class DraftSource:
    def __init__(self, name: str, settings: EngineSettings, tokenizer: Tokenizer) -> None:
        """`tokenizer` is the main model's."""
        self._name, self._settings = name, settings
        with self._named():
            self.source = source = Finder(GGUF, settings.download_dir).model(name)
            if source.is_adapter():
                raise CheckpointError("it is an adapter. Merge it into its base")
            self._config = config = Config(source.read_json(CONFIG), CONFIG)
            if pipeline := read_pipeline(source, config, is_encoder(config)):
                raise CheckpointError(f"it is a model to {pipeline.task}, and cannot generate")
            self._architecture = find_architecture(config, True)
            own = Tokenizer(source, self._architecture)
            self._vocabulary = min(own.size, tokenizer.size)
            _check_same_tokens(own, tokenizer)

    def load(self, share: Share, target: Decoder, context: int) -> DraftModel:
        """On a CPU, 16-bit weights become int8, since guesses need no precision."""
        architecture, settings = self._architecture, self._settings
        with self._named():
            files, config = self.source.weight_files(), self._config
            weights = Weights(self.source.open_tensors(), share.backend, makes_int8=share.is_cpu)
            digest = hash_weights(files)
            with cached(weights, files, digest, config, settings.weight_cache_bytes) as weights:
                model = architecture.load(config, weights)
            context = min(context, architecture.context(architecture.text_config(config)))
            # Beyond a few sequences, a step has no time to spare for guesses.
            sequences = 4 * share.backend.capacity.spare_rows
            own = replace(settings, max_num_seqs=sequences, kv_cache_tokens=None)
            limits = Limits.choose(own, model, context, int(share.free_memory() * _MEMORY_SHARE))
        if most := settings.kv_cache_tokens:
            limits = replace(limits, cache_blocks=min(limits.cache_blocks, blocks_for(most)))
        vocabulary = min(self._vocabulary, model.shape.vocabulary, target.shape.vocabulary)
        return DraftModel(model, limits, target, context, vocabulary)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, CapacityError) as error:
            message = f"draft_model {self._name}: {error}"
            raise type(error)(message, code=error.code) from None


def _check_same_tokens(own: Tokenizer, main: Tokenizer) -> None:
    """Models of one family may differ in their added tokens, which are seldom worth guessing."""
    for token in range(min(own.size, main.size)):
        if own.piece(token) != main.piece(token) and not (
            own.is_added(token) or main.is_added(token)
        ):
            ours, theirs = (brief(each.decode([token])) for each in (own, main))
            raise CheckpointError(
                f"it has another vocabulary: its token {token} is {ours}, where the model's is "
                f"{theirs}. Use a smaller model of the same family"
            )
