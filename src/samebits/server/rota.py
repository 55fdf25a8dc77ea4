"""Which models are in memory, and which requests must wait for theirs.

Each model has a claim on the budget: its weights and cache, and what that cache may have to grow to
for its open requests. An engine grows only within its claim, so no request fails for a neighbour.

A request that needs a load, or a larger claim, joins one line. For the first in it, idle models
leave. If that is not enough, busy ones take no new requests, and so become idle in the end.

All of this happens on the event loop, but for loading and freeing.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from samebits.device.sharing import Device
from samebits.errors import SamebitsError
from samebits.runtime.variant import Variant
from samebits.server import log
from samebits.server.resident import Fault, Resident

_LEAST_CACHE = 0.25  # of a model's weights
_USUAL_CACHE = 0.125  # of the budget, where not all models fit at once


@dataclass(eq=False)
class _Seat:
    """A model's place in the budget."""

    resident: Resident
    least: int = 0  # the room that a load needs, once one has found the usual too small
    promised: int = 0
    users: int = 0
    last_used: float = 0.0

    @property
    def claim(self) -> int:
        return max(self.promised, self.resident.taken_bytes)


@dataclass(eq=False)
class Turn:
    """Once it is granted, its model stays, and has room for a sequence of `tokens`."""

    seat: _Seat
    tokens: int
    is_granted: bool = False
    fault: Fault | None = None
    is_closed: bool = False
    decided: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> None:
        await self.decided.wait()
        if self.fault:
            raise self.fault.error()
        if self.is_closed:
            raise SamebitsError("the server is shutting down", code="closed")


class Rota:
    """A model that needs the whole `budget` runs alone, and is then held only to the device's."""

    def __init__(
        self, residents: Sequence[Resident], device: Device | None = None, budget: int = 0
    ) -> None:
        self.residents, self.budget, self._device = residents, budget, device
        self._seats = {resident: _Seat(resident) for resident in residents}
        self._line: list[Turn] = []
        self._draining: set[_Seat] | None = None  # a set while room is being made
        self._changed = asyncio.Event()
        self._attendant: asyncio.Task[None] | None = None
        self._loader = ThreadPoolExecutor(1, "samebits-models")

    @classmethod
    def of_one(cls, variant: Variant, name: str | None) -> Self:
        """It never leaves."""
        resident = Resident(variant.name, name)
        resident.take_in(variant)
        return cls([resident])

    def waiting_for(self, resident: Resident) -> int:
        return sum(turn.seat.resident is resident for turn in self._line)

    @contextlib.contextmanager
    def turn(self, resident: Resident, tokens: int = 0) -> Iterator[Turn]:
        """Leaving the block gives it up, whether it was granted or not."""
        seat = self._seats[resident]
        if not self._grant(turn := Turn(seat, tokens)):
            self._line.append(turn)
            if self._attendant is None or self._attendant.done():
                self._attendant = asyncio.create_task(self._attend())
        try:
            yield turn
        finally:
            if turn.is_granted:
                seat.users, seat.last_used = seat.users - 1, time.monotonic()
                if not seat.users:
                    self._promise(seat, 0)
            elif turn in self._line:
                self._line.remove(turn)
            self._changed.set()

    def has_room_for(self, turn: Turn, tokens: int) -> bool:
        """Its model's claim is raised if that needs no wait. Otherwise take a new turn."""
        seat = turn.seat
        if seat.resident.pinned is None or (need := self._need(seat, tokens)) <= seat.claim:
            return True
        if self._draining is not None or need > self._room(seat):
            return False
        self._promise(seat, need)
        return True

    def load_before_serving(self, resident: Resident) -> Variant:
        async def load() -> None:
            with self.turn(resident) as turn:
                await turn.wait()

        if not resident.loaded:
            asyncio.run(load())
        assert resident.loaded
        return resident.loaded.variant

    def fail_waiting(self) -> None:
        for turn in self._line:
            turn.is_closed = True
            turn.decided.set()
        self._line = []
        self._changed.set()

    def close(self) -> None:
        """A load that has begun is waited for."""
        self._loader.shutdown(cancel_futures=True)
        for resident in self.residents:
            if resident.loaded:
                resident.loaded.variant.close()

    def _grant(self, turn: Turn) -> bool:
        seat, resident = turn.seat, turn.seat.resident
        is_barred = not resident.loaded or resident.has_stopped or seat in (self._draining or ())
        if (resident.pinned and is_barred) or not self.has_room_for(turn, turn.tokens):
            return False
        seat.users, turn.is_granted = seat.users + 1, True
        turn.decided.set()
        return True

    async def _attend(self) -> None:
        """Whoever waits for a model is let in with the first who did, so one load serves many."""
        while self._line:
            first = self._line[0]
            try:
                await self._make_room(first)
                if first in self._line and not first.seat.resident.loaded:
                    await self._load(first.seat)
            except Exception as error:  # the line must go on
                self._draining = None
                self._refuse(first.seat, Fault(first.seat.resident.explain(error), False))
            self._line = [turn for turn in self._line if not self._grant(turn)]

    async def _make_room(self, turn: Turn) -> None:
        """`draining` only grows meanwhile, and no claim does, so this ends."""
        seat, draining = turn.seat, set[_Seat]()
        self._draining = draining
        while turn in self._line:
            if seat.resident.has_stopped:
                others, lacking = [seat], seat.claim
            else:
                others = [s for s in self._seats.values() if s is not seat and s.resident.loaded]
                lacking = self._need(seat, turn.tokens) - self._room(seat)
            if lacking <= 0:
                break
            idle, busy = [s for s in others if not s.users], [s for s in others if s.users]
            lacking -= sum(each.claim for each in idle)
            if lacking <= 0 or not busy:
                await self._unload(min(idle, key=lambda each: each.last_used))
            else:
                enough = [each for each in busy if each.claim >= lacking]
                draining.update(enough or [max(busy, key=lambda each: each.claim)])
                self._changed.clear()
                await self._changed.wait()
        self._draining = None

    async def _unload(self, seat: _Seat) -> None:
        remains = seat.resident.let_go()
        await asyncio.get_running_loop().run_in_executor(self._loader, remains.free)
        log.info("unloaded %s", seat.resident.name)

    async def _load(self, seat: _Seat) -> None:
        resident, need, room = seat.resident, self._need(seat, 0), self._room(seat)
        seat.promised = max(need, min(self._usual_claim(resident), room))
        most, started = self._most(seat), time.monotonic()

        def load() -> Variant | Fault:
            if most and self._device and not self._device.has_free(need):
                return Fault("other programs have taken the memory", is_capacity=True)
            return resident.try_loading(most)

        result = await asyncio.get_running_loop().run_in_executor(self._loader, load)
        if isinstance(result, Variant):
            resident.take_in(result)
            seat.least = resident.taken_bytes if result.settings.kv_cache_tokens else 0
            seat.last_used = now = time.monotonic()
            log.info("loaded %s in %.1f s", resident.name, now - started)
        elif result.is_capacity and most:
            seat.least = room + 1  # so one more model leaves before the next try
        else:
            log.warning("%s", result.message)
            resident.fault, seat.least = result, 0
            self._refuse(seat, result)
        self._promise(seat, 0)

    def _refuse(self, seat: _Seat, fault: Fault) -> None:
        for turn in [turn for turn in self._line if turn.seat is seat]:
            self._line.remove(turn)
            turn.fault = fault
            turn.decided.set()
        if not seat.users:
            self._promise(seat, 0)

    def _promise(self, seat: _Seat, size: int) -> None:
        seat.promised = size
        if seat.resident.pinned and (loaded := seat.resident.loaded):
            loaded.variant.engine.share.most_bytes = self._most(seat)

    def _most(self, seat: _Seat) -> int | None:
        return claim if (claim := seat.claim) < self.budget else None

    def _room(self, seat: _Seat) -> int:
        return self.budget - sum(each.claim for each in self._seats.values() if each is not seat)

    def _need(self, seat: _Seat, tokens: int) -> int:
        if loaded := seat.resident.loaded:
            engine = loaded.variant.engine
            need = engine.share.taken_bytes + engine.limits.growth_for(engine.model, tokens)
        else:
            need = max(_least_claim(seat.resident), seat.least)
        return min(need, self.budget)

    def _usual_claim(self, resident: Resident) -> int:
        """Its cache is sized from this. If all models fit at once, each leaves the others' part."""
        pinned = resident.pinned
        assert pinned
        if pinned.settings.kv_cache_tokens or pinned.settings.kv_cache_memory_bytes:
            return self.budget
        if (of_all := sum(map(_least_claim, self.residents))) <= self.budget:
            return self.budget * _least_claim(resident) // of_all
        return pinned.weight_bytes + int(_USUAL_CACHE * self.budget)


def _least_claim(resident: Resident) -> int:
    if (pinned := resident.pinned) is None:
        return 0
    cache = pinned.settings.kv_cache_memory_bytes or int(_LEAST_CACHE * pinned.weight_bytes)
    return pinned.weight_bytes + cache
