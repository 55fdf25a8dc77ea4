"""How much an engine takes on at once. None of this changes a result."""

from dataclasses import dataclass, replace
from typing import Self

from samebits.device.protocol import BLOCK_SIZE, blocks_for
from samebits.engine.requests.request import LONGEST_LABEL
from samebits.errors import CapacityError
from samebits.layers.decoder import Decoder
from samebits.settings import EngineSettings
from samebits.util.machine import gigabytes

_CACHE_SHARE = 0.6  # of the memory that the weights leave
_SPARE_SHARE = 0.2  # of that too, left to activations and to other programs
_MAX_SPARE_BYTES = 2_000_000_000
_IMAGE_SHARE = 0.15
_MAX_IMAGE_BYTES = 4_000_000_000
_TOKENS_PER_SEQUENCE = 1024  # a default cache holds this much for each, or one whole context
_DEFAULT_DRAFT = 8


@dataclass(frozen=True)
class Limits:
    sequences: int
    batched_tokens: int
    cache_blocks: int
    most_cache_blocks: int  # the cache may be enlarged to this, for a sequence that outgrows it
    spare_bytes: int  # of free memory, which only a sequence that runs alone may take
    window_blocks: int  # for sliding layers
    states: int  # for recurrent layers
    image_bytes: int
    adapters: int
    prefix_caching: bool
    draft_tokens: int
    spare_rows: int
    recordings: int

    @classmethod
    def choose(cls, settings: EngineSettings, model: Decoder, context: int, free: int) -> Self:
        capacity = model.backend.capacity
        sequences = settings.max_num_seqs or capacity.sequences
        batched_tokens = settings.max_num_batched_tokens or capacity.batched_tokens
        size, most_bytes = model.footprint, settings.kv_cache_memory_bytes
        share = min(int(free * _CACHE_SHARE), most_bytes or free)
        # Windows or states may take half of the share, which leaves the rest for long contexts.
        states = window_tokens = 0
        if size.state_bytes:  # two for each sequence, and some for cached prefixes
            states = max(min(5 * sequences // 2 + 2, share // 2 // size.state_bytes), 2)
        if size.window:
            for_all = sequences * (size.window + 2 * BLOCK_SIZE) + batched_tokens
            affordable = min(for_all, share // 2 // size.window_bytes)
            window_tokens = max(affordable, _least_window_tokens(model, batched_tokens))
        tokens = settings.kv_cache_tokens
        if tokens is None:
            wanted = max(context, sequences * _TOKENS_PER_SEQUENCE)
            tokens = max(min(wanted, size.tokens_within(share, window_tokens, states)), 1)
        most_tokens = settings.kv_cache_tokens or max(tokens, context)
        if most_bytes:
            within = size.tokens_within(most_bytes, window_tokens, states)
            most_tokens = min(most_tokens, within // BLOCK_SIZE * BLOCK_SIZE)
            if most_tokens <= 0:
                least = size.bytes_for(BLOCK_SIZE, window_tokens, states)
                raise CapacityError(f"kv_cache_memory_bytes must be at least {least:,}")
        tokens = blocks_for(min(tokens, most_tokens)) * BLOCK_SIZE
        if (cache_bytes := size.bytes_for(tokens, window_tokens, states)) > free:
            raise CapacityError(
                f"a cache of {tokens:,} tokens needs {gigabytes(cache_bytes)}, but only "
                f"{gigabytes(free)} is free. Lower kv_cache_tokens"
            )
        draft = settings.speculative_tokens
        return cls(
            sequences=sequences,
            batched_tokens=batched_tokens,
            cache_blocks=blocks_for(tokens),
            most_cache_blocks=blocks_for(most_tokens),
            spare_bytes=min(int(free * _SPARE_SHARE), _MAX_SPARE_BYTES),
            window_blocks=blocks_for(window_tokens),
            states=states,
            # An encoding is worth keeping for about as long as its prefix stays cached.
            image_bytes=min(
                int(free * _IMAGE_SHARE), _MAX_IMAGE_BYTES, cache_bytes // 2, free - cache_bytes
            ),
            adapters=settings.max_loras,
            prefix_caching=settings.enable_prefix_caching and not model.both_ways,
            draft_tokens=_DEFAULT_DRAFT if draft is None else draft,
            spare_rows=capacity.spare_rows,
            recordings=capacity.recordings,
        )

    @property
    def cache_tokens(self) -> int:
        return self.cache_blocks * BLOCK_SIZE

    def cache_bytes(self, model: Decoder) -> int:
        window_tokens = self.blocks_for_windows(model) * BLOCK_SIZE
        return model.footprint.bytes_for(self.cache_tokens, window_tokens, self.states)

    def growth_for(self, model: Decoder, tokens: int) -> int:
        """The bytes by which the cache must grow, for one sequence of this length."""
        blocks = max(min(blocks_for(tokens), self.most_cache_blocks), self.cache_blocks)
        return replace(self, cache_blocks=blocks).cache_bytes(model) - self.cache_bytes(model)

    def enlarged(self, model: Decoder, blocks: int, free: int) -> Self:
        """With twice the cache, or as much more as memory allows. That may be short of `blocks`."""
        room = free + self.cache_bytes(model)
        window_tokens = max(
            self.window_blocks * BLOCK_SIZE, _least_window_tokens(model, self.batched_tokens)
        )
        possible = model.footprint.tokens_within(room, window_tokens, self.states) // BLOCK_SIZE
        wanted = max(2 * self.cache_blocks, blocks)
        return replace(self, cache_blocks=min(wanted, possible, self.most_cache_blocks))

    def blocks_for_windows(self, model: Decoder) -> int:
        """Whatever the other limits, one sequence alone can take a step."""
        least = blocks_for(_least_window_tokens(model, self.batched_tokens))
        return min(max(self.window_blocks, least), self.cache_blocks)


def _least_window_tokens(model: Decoder, batched_tokens: int) -> int:
    """A window and the longest chunk, with a partly used block at either end."""
    chunk = max(batched_tokens + model.longest_unbroken, LONGEST_LABEL)
    return model.footprint.window + chunk + 2 * BLOCK_SIZE
