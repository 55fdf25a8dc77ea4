"""Small cases that reach every kind of kernel. The CPU's results are their reference.

Widths are aligned as real models' are, so that the same kinds of binary run. Portable kernels must
give the CPU's bits, so their cases are `extreme`. A GPU's own must be near them, in many rows.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from samebits.device import protocol
from samebits.device.cuda.attention_plan import SPLIT
from samebits.device.cuda.device_io import INTERPRETED
from samebits.device.numerics import PARTITION
from samebits.device.protocol import BLOCK_SIZE, NO_SLOT, Backend, Correction, Draw, Tensor
from samebits.device.quantised.formats import Format
from samebits.device.quantised.random_blocks import random_weight
from samebits.device.quantised.weight import StoredWeight
from samebits.util.arrays import FloatArray, IntArray


class Case(NamedTuple):
    name: str
    rows: int
    run: Callable[[IntArray], Tensor]  # the results of some of the rows
    rounds: bool = True  # whether natively they pass through the type of products
    floor: float = 2**-16  # room for long float32 sums, though TF32, at 2^-11, would be caught


Cases = Iterator[Case]


def _normal(*shape: int, seed: int = 0) -> FloatArray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _inputs(count: int, width: int, extreme: bool) -> FloatArray:
    """Extreme rows reach the subnormal numbers and the far ends of the activations."""
    x = _normal(count, width, seed=2)
    if extreme:
        x *= _normal(count, width, seed=1)
        x[:3] *= np.array([[1e-39], [1e-20], [40]], np.float32)
    return x


def _weight(stored: Format | str, outputs: int, inputs: int, seed: int = 0) -> StoredWeight:
    if isinstance(stored, Format):
        return random_weight(stored, outputs, inputs, seed)
    return np.array(_normal(outputs, inputs, seed=seed) * inputs**-0.5, stored)


def _case(
    ops: Backend, name: str, work: Callable[..., Tensor], *inputs: FloatArray, **more: Any
) -> Case:
    """Of work on tensors that have a row for each of its results."""
    return Case(name, len(inputs[0]), lambda r: work(*(ops.tensor(x[r]) for x in inputs)), **more)


def _products(ops: Backend, stored: Format | str, extreme: bool) -> Cases:
    count, outputs = (5, 48) if extreme else (255, 256)
    width = 288 if INTERPRETED else 1280  # more than the longest step of a tile
    x, parts = _inputs(count, width, extreme), [_weight(stored, outputs, width, s) for s in (0, 1)]
    plain, gated = ops.load_matrix(parts, _normal(2 * outputs)), ops.load_matrix(parts, gated=True)
    added, is_exact = _inputs(count, 2 * outputs, extreme), isinstance(stored, Format)
    yield _case(
        ops,
        "matmul",
        lambda x, r: ops.linear(x, plain, residual=r, scale=0.3),
        x,
        added,
        rounds=not _has_integers(stored),
    )
    yield _case(ops, "gated matmul", lambda x: ops.linear(x, gated), x)
    yield Case(
        "embedding", 3, lambda r: ops.embed(plain, ops.indices((outputs - 1) * r)), not is_exact
    )


def _has_integers(stored: Format | str) -> bool:
    return isinstance(stored, Format) and not stored.floats


def _experts(ops: Backend, stored: Format | str, extreme: bool) -> Cases:
    count, width = (4, 64) if extreme else (150, 256)
    parts = [_weight(stored, width, width, seed) for seed in range(3)]
    gate_up = ops.load_experts([ops.load_matrix(parts[i : i + 2], gated=True) for i in range(2)])
    down = ops.load_experts([ops.load_matrix([part]) for part in parts[1:]])

    def run(x: Tensor, logits: Tensor) -> Tensor:
        routes = ops.route(logits, 2, "sigmoid")
        y = ops.grouped_linear(ops.grouped_linear(x, gate_up, routes, weighted=True), down, routes)
        return ops.add_routed(ops.zeros(len(x), width), y, routes)

    # In integers, the inputs of `down` are rounded to 8 bits as well.
    more = {"floor": 2**-5} if _has_integers(stored) else {}
    yield _case(
        ops, "the experts' matmul", run, _inputs(count, width, extreme), _normal(count, 2), **more
    )


def _rows(ops: Backend, _: None, extreme: bool) -> Cases:
    x, y = _inputs(5 if extreme else 37, 1152, extreme), _normal(5 if extreme else 37, 1152)
    gain, of_head = ops.tensor(_normal(1, 1152)), ops.tensor(_normal(1, 128))
    eye = np.eye(64, dtype=np.float32)
    same, pair = ops.load_matrix([eye]), ops.load_matrix([4 * eye, 4 * eye[::-1]], gated=True)
    works: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "RMS norm": lambda x, _: ops.rms_norm(x, gain, 1e-5),
        "RMS norm of heads": lambda x, _: ops.rms_norm(x, of_head, 1e-6),
        "layer norm": lambda x, _: ops.layer_norm(x, gain, gain, 1e-5),
        "addition": lambda x, y: ops.add(x, y, 0.3),
        "scaling": lambda x, y: ops.gate(x, ops.columns(y, 0, 1)),
        "clamping": lambda x, _: ops.clamp(ops.scale(x, 0.3), -0.4, 0.2),
        "silu": lambda x, y: ops.gate(y, x, "silu"),
        "sigmoid": lambda x, y: ops.gate(y, x, "sigmoid"),
        "gelu": lambda x, _: ops.linear(ops.columns(x, 0, 64), same, activation="gelu"),
        "gelu_tanh": lambda x, _: ops.linear(ops.columns(x, 0, 64), same, activation="gelu_tanh"),
        "tanh": lambda x, _: ops.linear(ops.columns(x, 0, 64), same, activation="tanh"),
        "clamped gate": lambda x, _: ops.linear(ops.columns(x, 0, 64), pair, activation="clamped"),
    }
    yield from (_case(ops, name, work, x, y) for name, work in works.items())
    yield _case(ops, "mixing", ops.mix_runs, x[:, :200], rounds=False)
    yield _case(ops, "rope", ops.rope, x, y[:, :128], rounds=False)


def _routing(ops: Backend, *_: object) -> Cases:
    def run(rows: IntArray) -> Tensor:
        x, y = ops.tensor(_normal(5, 64)[rows]), ops.tensor(_normal(5, 4, 64)[rows].reshape(-1, 64))
        added = ops.add_routed(x, y, ops.route(x, 4, "softmax"), weighted=True)
        routes = ops.route(x, 4, "renormalised", ops.tensor(_normal(1, 64)))
        return ops.add_routed(added, y, routes, weighted=True)

    yield Case("routing", 5, run)


def _corrections(ops: Backend, _: None, extreme: bool) -> Cases:
    matrix, slots = ops.load_matrix([_normal(96, 96)]), np.array([1, NO_SLOT, 1, 0])
    own = [ops.new_corrections(matrix, 2, for_embedding=embeds) for embeds in (False, True)]
    for each in own:
        ops.set_corrections(
            each, 1, [Correction(_normal(24, 96), _normal(96, 24), 0.3, _normal(96))]
        )

    def run(rows: IntArray) -> Tensor:
        x, chosen = ops.tensor(_inputs(4, 96, extreme)[rows]), ops.indices(slots[rows])
        embedded = ops.embed(matrix, ops.indices(rows), (own[1], chosen))
        return ops.join_columns([ops.linear(x, matrix, adapted=(own[0], chosen)), embedded])

    yield Case("low-rank corrections", 4, run)


def _attention(ops: Backend, _: None, extreme: bool) -> Cases:
    """A prompt's last rows, which straddle a split of the keys, and its last row decoded."""
    (heads, kv_heads, border, reach), size = (
        (4, 1, PARTITION, 90) if extreme else (32, 8, SPLIT, 9999),
        128,
    )
    table, ends = np.arange(border // BLOCK_SIZE + 1)[::-1], np.arange(border - 8, border + 21, 4)
    slots = (table[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
    cache, queries = (
        ops.new_cache(len(table), kv_heads, size),
        _inputs(len(ends), heads * size, extreme),
    )
    keys, values = (_normal(len(slots), kv_heads * size, seed=seed) for seed in (0, 1))
    values[:, :8] *= 1e-6  # subnormal in float16
    ops.store(cache, ops.tensor(keys), ops.tensor(values), ops.indices(slots))

    def run(rows: IntArray, is_biased: bool = False) -> Tensor:
        bias = ops.tensor(_normal(heads, 41)), ops.indices(ends[rows] - 9)
        ranges = np.maximum(ends[rows] - reach, 0), ends[rows]
        seen = protocol.Visibility(np.array([0, len(rows)]), table[None], *ranges)
        plan = ops.plan_attention(seen, heads, kv_heads)
        added = (bias, ops.tensor(_normal(1, heads) + 5)) if is_biased else (None, None)
        return ops.attend(ops.tensor(queries[rows]), cache, plan, *added)

    yield Case("attention", len(ends), run)
    yield Case("attention with a bias and sinks", len(ends), lambda rows: run(rows, is_biased=True))
    yield Case("attention", 1, lambda _: run(np.array([len(ends) - 1])))


def _sampling(ops: Backend, *_: object) -> Cases:
    width, tokens, even = 4800, np.arange(0, 4800, 7), np.full(150, 0x55555555, np.int32)
    settings: list[dict[str, Any]] = [
        {"penalties": protocol.Penalties(tokens, tokens % 3, 1.1, 0.3, 0.2)},
        {"bias": (tokens, _normal(len(tokens))), "banned": [2, 4], "temperature": 0.9, "top_k": 90},
        {"allowed": even, "temperature": 1.3, "top_k": 50, "top_p": 0.8, "min_p": 0.05},
    ]

    def run(rows: IntArray) -> Tensor:
        draws = [Draw(i, num_top=3, uniform=0.6, **settings[row]) for i, row in enumerate(rows)]
        picks = ops.sample(ops.tensor(_normal(3, width)[rows] * np.float32(2)), draws, width)
        numbers = [[p.token, p.logprob, p.rank, *np.ravel(p.top)] for p in picks]
        units = [512, 1, 512, *[512, 1] * 3]  # so that ids and ranks do not hide the rest
        return ops.tensor(np.divide(numbers, units, dtype=np.float32))

    yield Case("sampling", 3, run, rounds=False)


def _recurrence(ops: Backend, *_: object) -> Cases:
    """The second step goes on from the state that the first one left."""
    shape = protocol.Recurrence(key_heads=1, value_heads=2, key_dim=128, value_dim=32, taps=4)
    states, rates = ops.new_states(2, shape), ops.tensor(np.abs(_normal(2, shape.value_heads)))
    taps = ops.tensor(_normal(shape.taps, shape.channels) / np.float32(8))

    def step(count: int, before: int, after: int) -> Tensor:
        runs = ops.indices(np.array([0, count, before, after]))
        x = ops.convolve(ops.tensor(_normal(count, shape.channels)), taps, states, runs)
        inputs = [ops.columns(x, *ends) for ends in [(0, 128), (128, 256), (256, 320)]]
        gates = ops.tensor(_normal(count, 2 * shape.value_heads))
        return ops.join_columns([x, ops.delta_rule([*inputs, gates], rates, states, runs)])

    yield Case("recurrence", 4, lambda _: step(4, -1, 1))
    yield Case("recurrence", 1, lambda _: step(1, 1, 0))


CASES: dict[str, list[Callable[[Backend, Any, bool], Cases]]] = {
    "general": [_rows, _routing, _corrections, _attention, _sampling],
    "products": [_products],
    "experts": [_experts],
    "recurrence": [_recurrence],
}
"""By `Subject.family`."""
