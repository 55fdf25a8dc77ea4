"""Each back-end operation again, in plain float64 NumPy, written from its definition."""

import math

import numpy as np


def sigmoid(x):
    return 0.5 * (1 + np.tanh(x / 2))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS = {"silu": silu, "sigmoid": sigmoid, "gelu": gelu, "gelu_tanh": gelu_tanh}
FUNCTIONS["tanh"] = np.tanh


def gate(x, gates, function):
    if function == "clamped":
        return silu(1.702 * np.minimum(gates, 7).astype(np.float64)) / 1.702 * (x.clip(-7, 7) + 1)
    return FUNCTIONS[function](gates.astype(np.float64)) * x


def linear(x, parts, bias=None, gated=False, activation=None, residual=0.0, scale=1.0):
    y = x.astype(np.float64) @ np.concatenate([part.astype(np.float64) for part in parts]).T
    if bias is not None:
        y = y + bias
    if gated:
        gates, up = np.split(y, 2, axis=1)
        y = gate(up, gates, activation or "silu")
    elif activation:
        y = FUNCTIONS[activation](y)
    return residual + scale * y


def corrected(part, correction):
    """The weight that a correction amounts to."""
    if correction is None:
        return part
    a, b = (each.astype(np.float64) for each in (correction.a, correction.b))
    magnitude = 1 if correction.magnitude is None else correction.magnitude[:, None]
    return magnitude * (part + correction.scale * b @ a)


def rms_norm(x, weight, eps):
    runs = x.astype(np.float64).reshape(len(x), -1, weight.size)
    return (runs / np.sqrt((runs**2).mean(-1, keepdims=True) + eps) * weight).reshape(x.shape)


def layer_norm(x, weight, bias, eps):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def mix_runs(x):
    signs = np.array([[(-1) ** (i & j).bit_count() for i in range(32)] for j in range(32)])
    whole = x.shape[1] // 32 * 32
    mixed = x[:, :whole].astype(np.float64).reshape(len(x), -1, 32) @ signs
    return np.hstack([mixed.reshape(len(x), whole), x[:, whole:]])


def rope(x, rotation):
    cosine, sine = np.split(rotation.astype(np.float64)[:, None], 2, axis=-1)
    a, b = np.split(x.reshape(len(x), -1, rotation.shape[1]), 2, axis=-1)
    return np.concatenate([a * cosine - b * sine, b * cosine + a * sine], axis=-1).reshape(x.shape)


def route(logits, top_k, weighting):
    """Each row's experts and their weights, [rows, top_k]."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    wide = logits.astype(np.float64)
    shares = sigmoid(wide) if weighting == "sigmoid" else np.exp(log_softmax(wide))
    weights = np.take_along_axis(shares, chosen, axis=1)
    return chosen, weights / (weights.sum(1, keepdims=True) if weighting == "renormalised" else 1)


def routed_mlp(x, logits, stored, top_k, weighting, residual, weighs_inputs):
    """`stored` holds (gate, up, down) for each expert."""
    out = residual.astype(np.float64)
    for row, choices in enumerate(zip(*route(logits, top_k, weighting), strict=True)):
        for expert, weight in zip(*choices, strict=True):
            before, after = (weight, 1) if weighs_inputs else (1, weight)
            inner = linear(before * x[row, None], stored[expert][:2], gated=True)
            out[row] += after * linear(inner, stored[expert][2:])[0]
    return out


def attention(queries, keys, values, first_keys, end_keys, head_dim, bias=None, sinks=None):
    """One sequence. `keys` and `values` are [positions, kv_heads * head_dim]."""
    q, k, v = (a.astype(np.float64).reshape(len(a), -1, head_dim) for a in (queries, keys, values))
    k, v = (a.repeat(q.shape[1] // a.shape[1], axis=1) for a in (k, v))
    out = np.empty_like(q)
    for row, (first, end) in enumerate(zip(first_keys, end_keys, strict=True)):
        scores = np.einsum("hd,khd->hk", q[row], k[first:end]) / math.sqrt(head_dim)
        if bias is not None:  # row i is at position i
            radius = bias.shape[1] // 2
            ahead = np.clip(np.arange(first, end) - row, -radius, radius)
            scores += math.log(2) * bias[:, radius + ahead]
        if sinks is not None:
            scores = np.hstack([scores, math.log(2) * sinks.T])
        shares = np.exp(log_softmax(scores))[:, : end - first]
        out[row] = np.einsum("hk,khd->hd", shares, v[first:end])
    return out.reshape(queries.shape)


def convolve(x, taps):
    """One sequence from its start."""
    padded = np.pad(x.astype(np.float64), ((len(taps) - 1, 0), (0, 0)))
    return silu(sum(tap * padded[index : index + len(x)] for index, tap in enumerate(taps)))


def delta_rule(queries, keys, values, gates, rates, shape):
    """One sequence from its start."""
    heads, repeats = shape.value_heads, shape.value_heads // shape.key_heads
    q, k = (x.reshape(len(x), -1, shape.key_dim).repeat(repeats, axis=1) for x in (queries, keys))
    v, (a, b) = values.reshape(len(values), heads, -1), np.hsplit(gates.astype(np.float64), 2)
    state, out = np.zeros((heads, shape.key_dim, shape.value_dim)), np.empty(v.shape)
    for row in range(len(v)):
        state *= np.exp(-rates[0] * np.logaddexp(0, a[row] + rates[1]))[:, None, None]
        change = (v[row] - np.einsum("hk,hkv->hv", k[row], state)) * sigmoid(b[row])[:, None]
        state += np.einsum("hk,hv->hkv", k[row], change)
        out[row] = np.einsum("hk,hkv->hv", q[row], state)
    return out.reshape(values.shape)


def log_softmax(x):
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def distribution(logits, draw, vocabulary):
    """The probability with which `draw` picks each token."""
    x = logits.astype(np.float64)
    if draw.bias:
        x[draw.bias[0]] += draw.bias[1]
    if penalties := draw.penalties:
        for token, count in zip(penalties.token_ids, penalties.counts, strict=True):
            x[token] *= penalties.repetition if x[token] < 0 else 1 / penalties.repetition
            x[token] -= (count > 0) * penalties.presence + count * penalties.frequency
    x[list(draw.banned)] = x[vocabulary:] = -np.inf
    if draw.allowed is not None:
        x[np.unpackbits(draw.allowed.view(np.uint8), bitorder="little")[: len(x)] == 0] = -np.inf
    order = np.argsort(-x, kind="stable")
    if draw.temperature == 0:
        return (np.arange(len(x)) == order[0]).astype(np.float64)
    p = np.exp(log_softmax(x / draw.temperature))
    p[order[draw.top_k or len(x) :]] = 0
    if draw.top_p < 1:
        p[order[np.searchsorted(np.cumsum(p[order]), draw.top_p * p.sum()) + 1 :]] = 0
    p[p < draw.min_p * p.max()] = 0
    return p / p.sum()
