"""A loaded matrix, and what each adapter adds to it."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from samebits.device.protocol import NO_SLOT, Adapted, Backend, Corrections, Indices, Matrix, Tensor

Slots: TypeAlias = "Indices | int"
"""The adapter slot of each row of an input, or one for all its rows."""


@dataclass(eq=False)
class Linear:
    backend: Backend
    matrix: Matrix
    corrections: dict[bool, Corrections] = field(default_factory=dict)  # True: those of `embed`
    mixes_inputs: bool = False

    def __call__(self, x: Tensor, slots: Slots, **options: Any) -> Tensor:
        """Options as for `Backend.linear`."""
        if self.mixes_inputs:
            x = self.backend.mix_runs(x)
        return self.backend.linear(
            x, self.matrix, **options, adapted=self._adapted(False, x, slots)
        )

    def embed(self, rows: Indices, slots: Slots = NO_SLOT) -> Tensor:
        return self.backend.embed(self.matrix, rows, self._adapted(True, rows, slots))

    def _adapted(self, embeds: bool, rows: Any, slots: Slots) -> Adapted | None:
        if embeds not in self.corrections or slots == NO_SLOT:
            return None
        if isinstance(slots, int):
            slots = self.backend.indices(np.full(len(rows), slots))
        return self.corrections[embeds], slots
