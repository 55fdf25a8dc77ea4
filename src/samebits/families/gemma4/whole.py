"""Gemma 4 with its images. What a checkpoint holds for audio is never read."""

import contextlib
from collections.abc import Mapping
from typing import Any

from samebits.checkpoint.config import Config
from samebits.device.protocol import Indices
from samebits.errors import CheckpointError
from samebits.families.gemma4.images import BUDGETS, images_attend_both_ways
from samebits.families.gemma4.text import Gemma4Text
from samebits.families.gemma4.tiler import Gemma4Tiler
from samebits.layers.batch import Batch
from samebits.layers.step import Step
from samebits.layers.weights import Weights
from samebits.util.arrays import IntArray


class Gemma4(Gemma4Text):
    """It reads only text if the encoder is left out or not supported. The tiler tells why."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        defaults: Mapping[str, Any],
        tiler: type[Gemma4Tiler],
    ) -> None:
        text = config.section("text_config")
        self._padding = text.integer("pad_token_id", 0)
        if not 0 <= self._padding < text.size("vocab_size", 262_144):
            raise text.fault("pad_token_id", "must be in the vocabulary")
        super().__init__(config, weights, defaults)
        weights.leave_unread("model.audio_tower", "model.embed_audio")
        settings = None
        with contextlib.suppress(CheckpointError):
            settings = tiler.read_encoder(config)
        self.vision = settings.load(weights, self.shape.width) if settings else None
        if self.vision and images_attend_both_ways(config):
            self.longest_unbroken = BUDGETS[-1]

    def per_layer_tokens(self, step: Step) -> Indices:
        """An image's rows take the padding token's."""
        padding = self._padding

        def select(batch: Batch) -> IntArray:
            tokens = batch.token_ids.copy()
            for use in batch.images:
                tokens[use.rows] = padding
            return tokens

        return step.indices("per-layer tokens", select)
