"""How much an engine takes on at once. None of this changes a result."""

from dataclasses import dataclass
from typing import Self

from samebits.backends.protocol import BLOCK_SIZE
from samebits.errors import CapacityError
from samebits.models.decoder import Decoder
from samebits.settings import EngineSettings
from samebits.util.machine import gigabytes

_CACHE_SHARE = 0.6  # of the memory that the weights leave
_IMAGE_SHARE = 0.15
_MAX_IMAGE_BYTES = 4_000_000_000
_TOKENS_PER_SEQUENCE = 1024  # a default cache holds this much for each, or one whole context
_DEFAULT_DRAFT = 8


@dataclass(frozen=True)
class Limits:
    sequences: int
    batched_tokens: int
    cache_blocks: int
    image_bytes: int
    prefix_caching: bool
    draft_tokens: int
    spare_rows: int
    recordings: int

    @classmethod
    def choose(cls, settings: EngineSettings, model: Decoder, context: int) -> Self:
        capacity, free = model.backend.capacity, model.backend.free_memory()
        sequences = settings.max_num_seqs or capacity.sequences
        token_bytes = max(model.cache_bytes_per_token, 1)
        tokens = settings.kv_cache_tokens
        if tokens is None:
            wanted = max(context, sequences * _TOKENS_PER_SEQUENCE)
            tokens = max(min(wanted, int(free * _CACHE_SHARE) // token_bytes), 1)
        if tokens * token_bytes > free:
            raise CapacityError(
                f"a cache of {tokens:,} tokens needs {gigabytes(tokens * token_bytes)}, but only "
                f"{gigabytes(free)} is free. Lower kv_cache_tokens"
            )
        draft = settings.speculative_tokens
        return cls(
            sequences=sequences,
            batched_tokens=settings.max_num_batched_tokens or capacity.batched_tokens,
            cache_blocks=-(-tokens // BLOCK_SIZE),
            # An encoding is worth keeping for about as long as its prefix stays cached.
            image_bytes=min(int(free * _IMAGE_SHARE), _MAX_IMAGE_BYTES, tokens * token_bytes // 2),
            prefix_caching=settings.enable_prefix_caching,
            draft_tokens=_DEFAULT_DRAFT if draft is None else draft,
            spare_rows=capacity.spare_rows,
            recordings=capacity.recordings,
        )

    @property
    def cache_tokens(self) -> int:
        return self.cache_blocks * BLOCK_SIZE
