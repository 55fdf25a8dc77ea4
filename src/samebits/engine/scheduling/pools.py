"""A model's caches, and the scheduler that hands out their blocks."""

from samebits.device.protocol import BLOCK_SIZE, Cache
from samebits.device.sharing import is_cpu
from samebits.engine.caches.blocks import BlockPool
from samebits.engine.caches.states import States
from samebits.engine.caches.windows import Windows
from samebits.engine.limits import Limits
from samebits.engine.scheduling.scheduler import Reservations, Scheduler
from samebits.engine.scheduling.sequence import S
from samebits.layers.decoder import Decoder
from samebits.util import machine


def new_caches(model: Decoder, limits: Limits) -> list[Cache]:
    return model.new_caches(limits.cache_blocks, limits.blocks_for_windows(model), limits.states)


def new_scheduler(
    model: Decoder, limits: Limits, reservations: Reservations[S], states_each: int = 2
) -> Scheduler[S]:
    def pool(blocks: int, block_bytes: int) -> BlockPool:
        """A CPU's caches take memory as they are used, and a GPU's when they are made."""
        if not is_cpu(model.backend):
            return BlockPool(blocks)
        spare = limits.spare_bytes
        return BlockPool(blocks, lambda more: more * block_bytes + spare <= machine.free_memory())

    size, most = model.footprint, limits.sequences
    windows = pool(limits.blocks_for_windows(model), BLOCK_SIZE * size.window_bytes)
    return Scheduler(
        pool(limits.cache_blocks, BLOCK_SIZE * size.token_bytes),
        reservations,
        min(most, limits.states // states_each) if limits.states else most,
        limits.prefix_caching,
        Windows(windows, size.window) if size.window else None,
        States(pool(limits.states, size.state_bytes)) if limits.states else None,
    )
