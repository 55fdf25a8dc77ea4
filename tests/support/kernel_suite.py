"""Each operation against its plain twin, and each row's bits against that row computed alone.

Subclass `KernelSuite` beside a `backend` fixture, with a `tolerance` that suits its formats.
"""

import functools
import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from samebits.device.protocol import (
    BLOCK_SIZE,
    NO_SLOT,
    NON_FINITE,
    NOTHING_ALLOWED,
    Correction,
    Draw,
    Penalties,
    Recurrence,
    Visibility,
)
from samebits.device.quantised.int8 import to_int8
from tests.support import twins

FORMATS = [ml_dtypes.bfloat16, np.float16, np.float32]
RECURRENCES = [
    Recurrence(key_heads=2, value_heads=4, key_dim=5, value_dim=7, taps=4),
    Recurrence(key_heads=1, value_heads=6, key_dim=16, value_dim=88, taps=2),
]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weight(outputs, inputs, dtype=np.float32, seed=0):
    return (normal(outputs, inputs, seed=seed) / np.sqrt(inputs)).astype(dtype)


def correction(outputs, inputs, rank, dtype=np.float32, seed=0, has_magnitude=False):
    a, b = weight(rank, inputs, dtype, seed), weight(outputs, rank, dtype, seed)
    return Correction(a, b, 0.7, 1 + normal(outputs, seed=seed) / 4 if has_magnitude else None)


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


class Paged:
    """Sequences whose keys and values lie scattered in a cache that is otherwise all NaN."""

    def __init__(self, backend, keys, values, heads, head_dim):
        self.backend, self.heads, self.kv_heads = backend, heads, keys[0].shape[1] // head_dim
        width = -(-max(map(len, keys)) // BLOCK_SIZE)
        self.tables = np.random.default_rng(0).permutation(len(keys) * width).reshape(-1, width)
        self.cache = backend.new_cache(self.tables.size, self.kv_heads, head_dim)
        stale = np.full((self.tables.size * BLOCK_SIZE, keys[0].shape[1]), np.nan, np.float32)
        self._store(stale, stale, np.arange(len(stale)))
        for table, own_keys, own_values in zip(self.tables, keys, values, strict=True):
            block, place = np.divmod(np.arange(len(own_keys)), BLOCK_SIZE)
            self._store(own_keys, own_values, table[block] * BLOCK_SIZE + place)

    def _store(self, keys, values, slots):
        ops = self.backend
        ops.store(self.cache, ops.tensor(keys), ops.tensor(values), ops.indices(slots))

    def attend(self, queries, starts, first_keys, end_keys, *added):
        ops = self.backend
        visibility = Visibility(np.array(starts), self.tables, first_keys, end_keys)
        plan = ops.plan_attention(visibility, self.heads, self.kv_heads)
        return ops.to_host(ops.attend(ops.tensor(queries), self.cache, plan, *added))


class KernelSuite:
    tolerance = 2e-5  # some 200 float32 roundings, on values near 1
    linear_shapes = ((1, 1, 1), (5, 33, 17), (16, 72, 104), (31, 1100, 45), (203, 40, 600))
    attention_cases = ((6, 2, 24, 70), (2, 2, 6, 300), (7, 1, 64, 530), (3, 3, 88, 33))
    vocabulary = 1003
    draws_per_case = 40

    def check(self, actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=self.tolerance, atol=self.tolerance)

    def check_rows(self, backend, run, expected, *inputs):
        """`run(*tensors)` matches its twin, and gives the last row the same bits alone."""
        together = backend.to_host(run(*(self.view(backend, x) for x in inputs)))
        self.check(together, expected)
        alone = backend.to_host(run(*(backend.tensor(x[-1:]) for x in inputs)))
        assert_same_bits(alone, together[-1:])

    def view(self, backend, x):
        """`x` as the middle columns of a wider tensor, with NaN on both sides."""
        wider = np.pad(x, ((0, 0), (3, 5)), constant_values=np.nan)
        return backend.columns(backend.tensor(wider), 3, 3 + x.shape[1])

    @pytest.mark.parametrize("dtype", FORMATS)
    def test_linear(self, backend, dtype):
        for rows, inputs, outputs in self.linear_shapes:
            x, parts = normal(rows, inputs), [weight(outputs, inputs, dtype)]
            run = functools.partial(backend.linear, matrix=backend.load_matrix(parts))
            self.check_rows(backend, run, twins.linear(x, parts), x)

    @pytest.mark.parametrize(
        ("activation", "gated"),
        [
            *itertools.product([None, "gelu", "gelu_tanh"], [False, True]),
            *[("tanh", False), ("clamped", True)],
        ],
    )
    def test_linear_with_everything_fused(self, backend, activation, gated):
        parts = [weight(37, 50), weight(50, 37, seed=1).T]  # the second is input-major
        x, bias, residual = 3 * normal(9, 50), normal(74), normal(9, 37 if gated else 74)
        matrix = backend.load_matrix(parts, bias, gated=gated)

        def run(x, residual):
            return backend.linear(x, matrix, activation=activation, residual=residual, scale=0.3)

        expected = twins.linear(x, parts, bias, gated, activation, residual, 0.3)
        self.check_rows(backend, run, expected, x, residual)

    @pytest.mark.parametrize("activation", [None, "gelu_tanh", "clamped"])
    def test_gate_and_up_in_different_formats(self, backend, activation):
        parts, x = [to_int8(weight(37, 64)), weight(37, 64, seed=1)], normal(9, 64)
        gates, up = (backend.linear(backend.tensor(x), backend.load_matrix([p])) for p in parts)
        expected = twins.gate(backend.to_host(up), backend.to_host(gates), activation or "silu")
        matrix = backend.load_matrix(parts, gated=True)
        run = functools.partial(backend.linear, matrix=matrix, activation=activation)
        self.check_rows(backend, run, expected, x)

    @pytest.mark.parametrize("function", ["silu", "sigmoid", "gelu_tanh"])
    @pytest.mark.parametrize("width", [1, 37])
    def test_gate(self, backend, function, width):
        x, gates = normal(7, 37), 3 * normal(7, width, seed=1)
        run = functools.partial(backend.gate, function=function)
        self.check_rows(backend, run, twins.gate(x, gates, function), x, gates)

    @pytest.mark.parametrize("dtype", FORMATS)
    def test_embed(self, backend, dtype):
        table, rows = weight(70, 19, dtype), np.array([69, 0, 16, 17, 33, 0])
        embedded = backend.embed(backend.load_matrix([table]), backend.indices(rows))
        assert_same_bits(backend.to_host(embedded), table[rows].astype(np.float32))

    @pytest.mark.parametrize("gated", [False, True])
    @pytest.mark.parametrize("is_mixed", [False, True], ids=["one format", "two formats"])
    def test_corrections(self, backend, gated, is_mixed):
        parts = [weight(37, 64, seed=seed) for seed in range(2 if gated else 3)]
        bias, x = normal(37 * len(parts)), normal(14, 64)
        stored = parts.copy()
        if is_mixed:  # with inputs that the integer product takes exactly
            stored[0] = to_int8(parts[0])
            parts[0], x = stored[0].dequantise(), np.rint(x * 20) / 64
            x[:, ::32] = 127 / 64
        matrix = backend.load_matrix(stored, bias, gated=gated)
        held = [
            [correction(37, 64, 3, FORMATS[i], i) for i in range(len(parts))],
            [None, correction(37, 64, 21, FORMATS[0], has_magnitude=True), None][: len(parts)],
            [None] * len(parts),
        ]
        corrections = backend.new_corrections(matrix, 3)
        for slot, own in [(2, held[0]), *enumerate(held)]:
            backend.set_corrections(corrections, slot, own)
        slots = np.array([0, 1, NO_SLOT, 0, 0, 2, 1, 0, 0, NO_SLOT, 0, 1, 1, 0])
        residual = None if is_mixed else normal(14, 37 if gated else 111)

        def run(rows, corrected=True):
            options = {"adapted": (corrections, backend.indices(slots[rows]))}
            options = options if corrected else {}
            if residual is not None:
                options.update(residual=backend.tensor(residual[rows]), scale=0.3)
            return backend.to_host(backend.linear(self.view(backend, x[rows]), matrix, **options))

        together, plain = run(slice(None)), run(slice(None), corrected=False)
        for row, slot in enumerate(slots):
            merged = list(map(twins.corrected, parts, held[slot]))
            ending = () if is_mixed else (residual[row], 0.3)
            self.check(together[row], twins.linear(x[[row]], merged, bias, gated, None, *ending)[0])
        for row in (1, 13):
            assert_same_bits(run([row]), together[[row]])
        kept = np.zeros(plain.shape, bool)
        kept[(slots == NO_SLOT) | (slots == 2)] = True
        kept[slots == 1, :37] = kept[slots == 1, 74:] = not gated
        assert_same_bits(together[kept], plain[kept])

    @pytest.mark.parametrize("dtype", FORMATS)
    def test_corrected_embeddings(self, backend, dtype):
        table, ids, slots = weight(70, 19), np.array([69, 0, 16, 0, 33]), [1, 0, NO_SLOT, 1, 0]
        held = [correction(19, 70, 2, dtype), correction(19, 70, 18, dtype, has_magnitude=True)]
        matrix = backend.load_matrix([table])
        corrections = backend.new_corrections(matrix, 2, for_embedding=True)
        for slot, own in enumerate(held):
            backend.set_corrections(corrections, slot, [own])
        options = {"adapted": (corrections, backend.indices(np.array(slots)))}
        out = backend.to_host(backend.embed(matrix, backend.indices(ids), **options))
        merged = np.stack([twins.corrected(table.T, own).T for own in [*held, None]])
        self.check(out, merged[slots, ids])
        assert_same_bits(out[2], table[16])

    def test_moving_values(self, backend):
        x, y, rows = normal(5, 19), normal(5, 3), np.array([4, 0, 2])
        joined = backend.join_columns([self.view(backend, x), backend.tensor(y)])
        taken = backend.take_rows(joined, backend.indices(rows))
        put = backend.put_rows(backend.zeros(6, 22), backend.indices(rows + 1), taken)
        expected = np.zeros((6, 22), np.float32)
        expected[rows + 1] = np.hstack([x, y])[rows]
        assert_same_bits(backend.to_host(put), expected)

    def test_no_rows(self, backend):
        none = backend.take_rows(backend.tensor(normal(2, 8)), backend.indices(np.arange(0)))
        none = backend.rms_norm(none, backend.tensor(normal(1, 8)), 1e-5)
        logits = backend.linear(none, backend.load_matrix([weight(5, 8)]))
        assert backend.to_host(logits).shape == (0, 5)
        assert backend.sample(logits, [], 5) == []

    def test_add_and_scale_rows(self, backend):
        x, y, factors = normal(7, 37), normal(7, 37, seed=1), normal(7, 1)
        self.check_rows(backend, lambda x, y: backend.add(x, y, -0.7), x - 0.7 * y, x, y)
        self.check_rows(backend, backend.gate, x * factors, x, factors)

    def test_scale_and_clamp(self, backend):
        x = normal(7, 37)
        x[0, :3] = np.nan, np.inf, -np.inf
        scaled = backend.scale(self.view(backend, x), 0.3)
        np.testing.assert_array_equal(backend.to_host(scaled), x * np.float32(0.3))
        clamped = backend.clamp(self.view(backend, x), -0.5, 1)
        np.testing.assert_array_equal(backend.to_host(clamped), x.clip(-0.5, 1))

    @pytest.mark.parametrize(("width", "span"), [(1, 1), (72, 72), (72, 12), (1100, 1100)])
    def test_rms_norm(self, backend, width, span):
        x, gain = normal(5, width), normal(1, span)
        run = functools.partial(backend.rms_norm, weight=backend.tensor(gain), eps=0.01)
        self.check_rows(backend, run, twins.rms_norm(x, gain, 0.01), x)

    @pytest.mark.parametrize("width", [3, 40, 1100])
    def test_layer_norm(self, backend, width):
        x, gain, bias = normal(5, width) + 4, normal(1, width), normal(1, width, seed=1)

        def run(x):
            return backend.layer_norm(x, backend.tensor(gain), backend.tensor(bias), 0.01)

        self.check_rows(backend, run, twins.layer_norm(x, gain, bias, 0.01), x)

    @pytest.mark.parametrize("head_dim", [2, 24, 88, 128])
    def test_rope(self, backend, head_dim):
        x, rotation = normal(5, 3 * head_dim), normal(5, head_dim)
        self.check_rows(backend, backend.rope, twins.rope(x, rotation), x, rotation)

    @pytest.mark.parametrize(
        ("weighting", "top_k"),
        [("sigmoid", 1), ("sigmoid", 2), ("softmax", 3), ("renormalised", 3)],
    )
    def test_routed_experts(self, backend, weighting, top_k):
        shapes = [(21, 40), (21, 40), (40, 21)]
        stored = [[weight(*s, seed=3 * e + i) for i, s in enumerate(shapes)] for e in range(19)]
        stored[3] = [np.full(shape, np.nan, np.float32) for shape in shapes]  # nobody chooses it
        gate_up = backend.load_experts([backend.load_matrix(s[:2], gated=True) for s in stored])
        down = backend.load_experts([backend.load_matrix(s[2:]) for s in stored])
        x, residual, logits = normal(11, 40), normal(11, 40, seed=1), normal(11, 19)
        logits[0], logits[1], logits[1, ::2] = 0.5, 0.0, -0.0  # ties go to the lower index
        logits[:, 3], before = -9, weighting == "sigmoid"

        def run(x, logits, residual):
            routes = backend.route(logits, top_k, weighting)
            inner = backend.grouped_linear(x, gate_up, routes, weighted=before)
            y = backend.grouped_linear(inner, down, routes)
            return backend.add_routed(residual, y, routes, weighted=not before)

        expected = twins.routed_mlp(x, logits, stored, top_k, weighting, residual, before)
        self.check_rows(backend, run, expected, x, logits, residual)

    def test_each_experts_factor_scales_its_weight(self, backend):
        y, logits, factors = normal(11, 2, 8), normal(11, 5), normal(1, 5)
        routes = backend.route(backend.tensor(logits), 2, "renormalised", backend.tensor(factors))
        each = backend.tensor(y.reshape(22, 8))
        added = backend.add_routed(backend.zeros(11, 8), each, routes, weighted=True)
        chosen, weights = twins.route(logits, 2, "renormalised")
        self.check(backend.to_host(added), np.einsum("rk,rkw->rw", weights * factors[0, chosen], y))

    @pytest.mark.parametrize("activation", [None, "clamped"])
    def test_each_choice_has_the_bits_of_linear_whatever_the_formats(self, backend, activation):
        gate, up = weight(37, 64), weight(37, 64, seed=1)
        reordered = replace(to_int8(up), input_order=np.random.default_rng(0).permutation(64))
        stored = [[gate, up], [to_int8(up), to_int8(gate)], [to_int8(gate), reordered]]
        matrices = [backend.load_matrix(parts, normal(74), gated=True) for parts in stored]
        x, logits = backend.tensor(4 * normal(9, 64)), normal(9, 3)
        routes = backend.route(backend.tensor(logits), 2, "softmax")
        experts = backend.load_experts(matrices)
        grouped = backend.grouped_linear(x, experts, routes, activation=activation)
        alone = [backend.linear(x, matrix, activation=activation) for matrix in matrices]
        each = np.stack(list(map(backend.to_host, alone)), 1)
        expected = each[np.arange(9)[:, None], twins.route(logits, 2, "softmax")[0]]
        assert_same_bits(backend.to_host(grouped), expected.reshape(18, 37))

    def test_a_row_of_nan_harms_no_other_rows_experts(self, backend):
        experts = backend.load_experts(
            [backend.load_matrix([weight(8, 8, seed=e)]) for e in (0, 1)]
        )
        x, logits = backend.tensor(normal(4, 8)), normal(4, 2)

        def run():
            routes = backend.route(backend.tensor(logits), 2, "renormalised")
            y = backend.grouped_linear(x, experts, routes)
            return backend.to_host(backend.add_routed(x, y, routes, weighted=True))

        clean = run()
        logits[1], logits[2, 0] = np.nan, np.nan
        dirty = run()
        assert np.isnan(dirty[1:3]).all()
        assert_same_bits(dirty[::3], clean[::3])

    @pytest.mark.parametrize("width", [7, 64, 333])
    def test_mixing_runs(self, backend, width):
        x = normal(19, width)
        self.check_rows(backend, backend.mix_runs, twins.mix_runs(x), x)

    def test_attention_with_a_bias(self, backend):
        length, table = 270, normal(4, 15)
        queries, keys, values = normal(length, 64), normal(length, 32), normal(length, 32, seed=1)
        at, paged = np.arange(length), Paged(backend, [keys], [values], 4, 16)
        ranges = np.maximum(at - 30, 0), np.minimum(at + 20, length)

        def attend(rows):
            bias = backend.tensor(table), backend.indices(rows)
            return paged.attend(queries[rows], [0, len(rows)], *(r[rows] for r in ranges), bias)

        together = attend(at)
        self.check(together, twins.attention(queries, keys, values, *ranges, 16, table))
        assert_same_bits(attend(at[250:251]), together[250:251])

    @pytest.mark.parametrize("head_dim", [16, 512])
    def test_attention_with_sinks(self, backend, head_dim):
        keys, values = (normal(530, head_dim, seed=seed) for seed in (0, 1))
        queries, sinks = normal(4, 3 * head_dim), np.array([[-200, 4, 200]], np.float32)
        paged = Paged(backend, [keys], [values], 3, head_dim)
        firsts, ends = np.array([0, 250, 0, 400]), np.array([1, 260, 529, 530])

        def attend(rows):
            own = queries[rows], [0, len(ends[rows])], firsts[rows], ends[rows]
            return paged.attend(*own, None, backend.tensor(sinks))

        together, twin = attend(slice(None)), (queries, keys, values, firsts, ends, head_dim)
        self.check(together, twins.attention(*twin, sinks=sinks))
        assert_same_bits(attend(slice(2, 3)), together[2:3])

    @pytest.mark.parametrize("reach", ["causal", "chunk", "window", "all"])
    def test_attention(self, backend, reach):
        for heads, kv_heads, head_dim, length in self.attention_cases:
            lengths = (length, 5)
            queries = 2 * normal(length + 5, heads * head_dim)
            keys = [normal(n, kv_heads * head_dim, seed=1) for n in lengths]
            values = [normal(n, kv_heads * head_dim, seed=2) for n in lengths]
            at = np.concatenate([np.arange(n) for n in lengths])
            firsts = {"chunk": at // 19 * 19, "window": np.maximum(at - 40, 0)}.get(reach, 0 * at)
            ends = np.repeat(lengths, lengths) if reach == "all" else at + 1
            paged = Paged(backend, keys, values, heads, head_dim)
            together = paged.attend(queries, [0, length, length + 5], firsts, ends)
            for index, own in enumerate([slice(length), slice(length, None)]):
                twin = (queries[own], keys[index], values[index], firsts[own], ends[own], head_dim)
                self.check(together[own], twins.attention(*twin))
            for own in [slice(length - 1, length), slice(length // 2, length // 2 + 3)]:
                count = own.stop - own.start
                alone = paged.attend(queries[own], [0, count, count], firsts[own], ends[own])
                assert_same_bits(alone, together[own])

    def test_attention_ignores_nan_outside_a_range(self, backend):
        queries, keys, values = (normal(40, 16, seed=seed) for seed in range(3))
        at = np.arange(40)
        ranges = ([0, 40], np.maximum(at - 9, 0), at + 1)
        clean = Paged(backend, [keys], [values], 2, 8).attend(queries, *ranges)
        keys[20] = values[20] = np.nan
        dirty = Paged(backend, [keys], [values], 2, 8).attend(queries, *ranges)
        sees_it = (at >= 20) & (at < 30)
        assert np.isnan(dirty[sees_it]).all()
        assert_same_bits(dirty[~sees_it], clean[~sees_it])

    @pytest.mark.parametrize("shape", RECURRENCES, ids=str)
    def test_recurrence_is_the_same_however_a_sequence_is_cut(self, backend, shape):
        keys, values = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        x, gates = normal(13, shape.channels) / 2, 3 * normal(13, 2 * shape.value_heads)
        taps, rates = normal(shape.taps, shape.channels) / 2, np.abs(normal(2, shape.value_heads))
        edges = [0, keys, 2 * keys, 2 * keys + values]
        states = backend.new_states(4, shape)

        def step(rows, *runs, x=x):
            runs = backend.indices(np.ravel(runs))
            seen = backend.convolve(self.view(backend, x[rows]), backend.tensor(taps), states, runs)
            inputs = [backend.columns(seen, *pair) for pair in itertools.pairwise(edges)]
            inputs += [self.view(backend, gates[rows]), backend.tensor(rates)]
            return backend.to_host(backend.delta_rule(inputs[:4], inputs[4], states, runs))

        whole = step(np.r_[:13], [0, 13, -1, 0])
        seen = np.hsplit(twins.convolve(x, taps), edges[1:3])
        self.check(whole, twins.delta_rule(*seen, gates, rates, shape))
        step(np.r_[:4], *([slot, slot + 1, -1, slot] for slot in range(4)), x=x * np.nan)
        cuts = [  # two copies of the sequence, which take turns with slots that hold NaN
            (np.r_[:1, :7], [0, 1, -1, 0], [1, 8, -1, 2]),
            (np.r_[7:8, 1:3], [0, 1, 2, 3], [1, 3, 0, 1]),
            (np.r_[3:13, 8:13], [0, 10, 1, 2], [10, 15, 3, 0]),
            (np.r_[3:5], [0, 2, 1, 3]),  # a state outlasts being read
        ]
        for rows, *runs in cuts:
            assert_same_bits(step(rows, *runs), whole[rows])

    def test_scores_ranks_and_rivals(self, backend):
        logits = 3 * normal(3, self.vocabulary)
        logits[1, [7, 500, 900]] = 20
        draws = [Draw(0, given=self.vocabulary - 1, num_top=4), Draw(1, given=500, num_top=2)]
        draws += [Draw(1), Draw(2, banned=[int(logits[2].argmax())], num_top=1)]
        picks = backend.sample(self.view(backend, logits), draws, self.vocabulary)
        assert [pick.rank for pick in picks[1:]] == [2, 1, 2]
        for draw, pick in zip(draws, picks, strict=True):
            expected = twins.log_softmax(logits[draw.row])
            order = np.argsort(-logits[draw.row], kind="stable").tolist()
            assert pick.rank == order.index(pick.token) + 1
            assert [token for token, _ in pick.top] == order[: draw.num_top]
            for token, logprob in [(pick.token, pick.logprob), *pick.top]:
                self.check(logprob, expected[token])

    @pytest.mark.parametrize(
        "settings",
        [
            {"temperature": 0},
            {"temperature": 1e-40},
            {"temperature": 1.0},
            {"temperature": 0.7, "top_k": 5},
            {"temperature": 1e6, "top_k": 1},
            {"temperature": 1.3, "top_p": 0.6},
            {"temperature": 1.0, "top_p": 0.0},
            {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.3},
        ],
        ids=str,
    )
    @pytest.mark.parametrize("edited", [False, True])
    def test_draws_follow_the_distribution(self, backend, settings, edited):
        size = self.vocabulary
        logits = 2 * normal(1, size)
        if settings["temperature"] > 0.5:
            logits = np.round(logits * 2) / 2  # many ties
        logits[0, -2] = 9  # padding, which must never be drawn
        draw = Draw(0, **settings)
        if edited:
            best = np.argsort(-logits[0, :-3])[:6]
            draw.bias = (np.array([3, 4]), np.array([6, -6], np.float32))
            draw.penalties = Penalties(
                np.append(best[:3], 4), np.array([0, 1, 3, 0]), 1.25, 0.5, 0.25
            )
            draw.banned = best[3:5].tolist()
            draw.allowed = np.random.default_rng(0).integers(
                -(2**31), 2**31, -(-size // 32), np.int32
            )
        cumulative = np.cumsum(twins.distribution(logits[0], draw, size - 3))
        cuts = (np.arange(self.draws_per_case) + 0.37) / self.draws_per_case
        draws = [replace(draw, uniform=cut) for cut in cuts.tolist()]
        picks = backend.sample(backend.tensor(logits), draws, size - 3)
        assert [p.token for p in picks] == np.searchsorted(cumulative, cuts, side="right").tolist()

        asked = [Draw(0, given=3), replace(draws[1], processed=True, num_top=9), draws[1]]
        _, processed, raw = backend.sample(backend.tensor(logits), asked, size - 3)
        assert processed.token == raw.token and raw == picks[1]
        if draw.temperature == 0:  # which reports the edits alone
            draw = replace(draw, temperature=1.0)
        shares = twins.distribution(logits[0], draw, size - 3)
        assert len(processed.top) == min(9, np.count_nonzero(shares))
        for token, value in [(processed.token, processed.logprob), *processed.top]:
            assert value == pytest.approx(np.log(shares[token]), abs=1e-5)

    def test_sampling_failures_stay_in_their_rows(self, backend):
        logits = normal(5, 70)
        logits[0, 69], logits[1, 0], logits[2, 33] = np.nan, np.inf, -np.inf
        draws = [Draw(0), Draw(1, temperature=1), Draw(2, given=1)]
        draws += [Draw(3, allowed=np.zeros(3, np.int32)), Draw(4)]
        tokens = [pick.token for pick in backend.sample(backend.tensor(logits), draws, 70)]
        assert tokens == [NON_FINITE] * 3 + [NOTHING_ALLOWED, logits[4].argmax()]
