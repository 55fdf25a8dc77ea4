"""What a model may ask of a device.

The rule for every operation: the sequence of roundings behind one output value depends only on
that value's own inputs, never on the other rows, their number, or how the work is split.

A back end may queue operations and run them later, in order. Only `sample`, `to_host` and
`synchronize` promise to wait.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from samebits.device.quantised.weight import StoredWeight
from samebits.util.arrays import FloatArray, IntArray, StoredArray

BLOCK_SIZE = 32
"""Tokens in one block of a key-value cache. Slot s is place s % BLOCK_SIZE of block s // it."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


# Each back end has its own classes for these, and nothing above it looks inside them.
Tensor: TypeAlias = Any
"""Activations, [rows, width]. `len` gives the rows."""
Indices: TypeAlias = Any
"""A list of integers on the device."""
Matrix: TypeAlias = Any
"""A weight, [outputs, inputs], with its bias."""
Corrections: TypeAlias = Any
"""One matrix's low-rank corrections, in numbered slots."""
Experts: TypeAlias = Any
"""One matrix of each expert of a layer."""
Routes: TypeAlias = Any
"""Each row's chosen experts, best first, and their weights."""
Cache: TypeAlias = Any
"""One layer's keys and values, in blocks."""
States: TypeAlias = Any
"""What one recurrent layer knows of a sequence, in float32, in each of many slots."""
AttentionPlan: TypeAlias = Any
"""A `Visibility`, prepared once for all the layers that share it."""
Input: TypeAlias = Any
"""What `tensor`, `indices` or `plan_attention` returned."""

Adapted: TypeAlias = tuple[Corrections, Indices]
"""A matrix's corrections, and the slot of each row."""

ScoreBias: TypeAlias = tuple[Tensor, Indices]
"""A table, [heads, 2 * radius + 1], and each query's position. A key that lies d places after its
query has column radius + d, or the nearest one. Values are in units of log 2."""
Activation = Literal["gelu", "gelu_tanh", "tanh", "clamped"]
"""The last is for gated matrices only. With g = min(gate, 7) and up clamped to 7 either way, it
yields `g * sigmoid(1.702 * g) * (up + 1)`."""
Gate = Literal["silu", "sigmoid", "gelu_tanh"] | None
Weighting = Literal["sigmoid", "softmax", "renormalised"]


@dataclass(frozen=True)
class Visibility:
    """Which keys each query attends to: a range of positions in its own sequence, never empty.

    Causal, chunked, windowed, cross and vision attention differ only in these ranges.
    """

    query_starts: IntArray  # [sequences + 1]; sequence i owns the rows from [i] up to [i + 1]
    block_tables: IntArray  # [sequences, blocks]; position p lies in block [i, p // BLOCK_SIZE]
    first_keys: IntArray  # [rows]
    end_keys: IntArray  # [rows], exclusive


@dataclass(frozen=True)
class Recurrence:
    """The sizes of a gated delta layer. Consecutive value heads share a head of keys."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution

    @property
    def channels(self) -> int:
        """Queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Correction:
    """Turns one part's `W x` into `magnitude * (W x + b (scale * (a x)))`."""

    a: StoredArray  # [rank, inputs]
    b: StoredArray  # [outputs, rank]
    scale: float = 1.0  # apart from `b`, so that 16-bit values keep their width
    magnitude: FloatArray | None = None  # [outputs]


NO_SLOT = -1
"""The slot of a row that takes no correction."""


@dataclass(frozen=True)
class Penalties:
    """A seen token's logit is divided by `repetition` (multiplied, if negative). Then, if its
    count is above 0, it loses `presence + frequency * count`."""

    token_ids: IntArray  # distinct: each token of the prompt and the output
    counts: IntArray  # how often each was generated
    repetition: float
    presence: float
    frequency: float


@dataclass(slots=True)
class Draw:
    """How to pick a token from one row of logits. The fields apply from top to bottom."""

    row: int
    given: int | None = None  # score this token, and skip everything but `num_top`
    bias: tuple[IntArray, FloatArray] | None = None  # distinct token ids, and what each gains
    penalties: Penalties | None = None
    banned: Sequence[int] = ()
    allowed: IntArray | None = None  # int32 words; bit t % 32 of word t // 32 allows token t
    temperature: float = 0.0  # 0 takes the largest logit
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0  # keep the fewest likeliest tokens, one at least, that reach this mass
    min_p: float = 0.0
    uniform: float = 0.0  # in [0, 1): where to cut the kept mass, laid out by ascending token id
    num_top: int = 0  # how many of the model's likeliest tokens to report
    processed: bool = False  # report the distribution that a chosen token was drawn from


@dataclass(slots=True)
class Pick:
    """The outcome of a `Draw`. Log-probabilities and ranks come from the unedited logits, unless it
    asks for `processed` ones. Those list no token that could not have been drawn.

    Wherever values tie, the lower token id comes first.
    """

    token: int  # or one of the two failures below
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # (token, log-probability), likeliest first


NON_FINITE = -1
"""`Pick.token` when the row holds a NaN or an infinity."""
NOTHING_ALLOWED = -2
"""`Pick.token` when the masks leave no token."""


@dataclass(frozen=True)
class Capacity:
    """Defaults for the engine's speed settings that suit a device."""

    sequences: int
    batched_tokens: int
    spare_rows: int  # a step with up to this many rows costs little more than a step with one
    recordings: int  # shapes of batch whose forward pass is kept to run again
    padding_rows: int = 0  # if any, a recording also serves fewer rows; this many more cost little


class Recording(Protocol):
    def rerun(self, inputs: Sequence[Input]) -> Tensor | None:
        """Do the recorded work on other inputs, or give None if they do not fit.

        They are for as many rows, or with `padding_rows` for fewer.
        The next rerun of any recording may overwrite the result.
        """


class Backend(Protocol):
    """`depth`, from 0 to 1, says how far through the model a weight or cache is used, so that a
    back end with several devices can place it. Activations follow on their own."""

    @property
    def identity(self) -> dict[str, str]:
        """The back end's share of the fingerprint."""

    @property
    def capacity(self) -> Capacity: ...

    def free_memory(self) -> int:
        """Bytes left for weights and caches."""

    def cache_bytes(self, kv_heads: int, head_dim: int) -> int:
        """Bytes that one token takes in one layer's cache."""

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Stop any threads. May be called from another thread, to cut a step short."""

    def record(
        self, work: Callable[[], Tensor], inputs: Sequence[Input]
    ) -> tuple[Tensor, Recording | None]:
        """Do `work`, and keep its launches if this back end can.

        It has run before, and makes no input of its own: `inputs` are all that may change.
        The recording must be dropped before any weight that it used.
        """

    # Weights and data

    def load_matrix(
        self,
        parts: Sequence[StoredWeight],
        bias: FloatArray | None = None,
        gated: bool = False,
        depth: float = 0.0,
    ) -> Matrix:
        """Stack `parts`, each [outputs, inputs] with any strides, into one weight.

        Parts may be quantised, each in its own format, and then stay packed.
        A gated matrix has two equal parts, gate and up.
        """

    def tensor(self, values: FloatArray, depth: float = 0.0) -> Tensor:
        """Copy a 2-D array to the device, in float32."""

    def indices(self, values: IntArray) -> Indices: ...

    def to_host(self, x: Tensor) -> FloatArray: ...

    # Moving values, with no arithmetic

    def embed(self, table: Matrix, rows: Indices, adapted: Adapted | None = None) -> Tensor: ...

    def zeros(self, rows: int, width: int) -> Tensor: ...

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view."""

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor: ...

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor: ...

    def put_rows(self, x: Tensor, rows: Indices, values: Tensor) -> Tensor:
        """`x` with distinct `rows` replaced. It may be changed in place; use the result."""

    # Arithmetic

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
        adapted: Adapted | None = None,
    ) -> Tensor:
        """`residual + scale * activation(x @ matrix.T + bias)`.

        A gated matrix yields `activation(gate) * up`, with silu if none is named.

        Weights with integer levels are multiplied in integers, unless in full precision. Each run
        of 32 inputs, in the weight's order, has `a_scale = peak / m` and codes `a = rint(x * (m /
        peak))`, for the format's `largest_input` m. Then, in float32, for each group of weights in
        ascending order:

            y = fma(float(sum(a * level)) * a_scale, step, y)
            y = fma(float(sum(a)) * a_scale, offset, y)      # if the format has offsets

        Where a row's slot corrects a part, its
        sums go on as follows, before the bias. All others keep their bits.

            t = scale * (a @ x)      # one chain of multiply-adds, ascending; x is not quantised
            y = fma(t[r], b[:, r], y)                        # for each r, ascending
            y = y * magnitude
        """

    def gate(self, x: Tensor, gates: Tensor, function: Gate = None) -> Tensor:
        """`function(gates) * x`, or `gates * x`, where `gates` is [rows, width] or [rows, 1]."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """`x + scale * y`, for equal shapes."""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """NaN stays NaN."""

    def mix_runs(self, x: Tensor) -> Tensor:
        """Hadamard's transform of each whole run of 32 columns, which spreads a large value over
        its run. For d = 1, 2, 4, 8 and 16 in turn, values a and b that lie d apart become a + b
        and a - b."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`weight` is [1, span]. Each run of `span` columns, a row or a head, is its own norm."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def rope(self, x: Tensor, rotation: Tensor) -> Tensor:
        """In each head, turn channel i with channel i + head_dim / 2.

        `rotation` is [rows, head_dim]: cosines, then sines.
        """

    # Corrections

    def new_corrections(
        self, matrix: Matrix, slots: int, *, for_embedding: bool = False
    ) -> Corrections:
        """Empty slots, for any matrix whose parts have the shapes and formats of this one's.

        Those `for_embedding` are for `embed`, whose inputs are one-hot rows of tokens.
        """

    def set_corrections(
        self, corrections: Corrections, slot: int, parts: Sequence[Correction | None]
    ) -> None:
        """Replace what a slot holds for each part of the matrix. Recordings stay valid."""

    # Experts. Choice `r * top_k + j` is row r's j-th best expert.

    def load_experts(self, matrices: Sequence[Matrix]) -> Experts:
        """They have one shape and one depth, and all or none are gated. Formats may differ."""

    def route(
        self, logits: Tensor, top_k: int, weighting: Weighting, factors: Tensor | None = None
    ) -> Routes:
        """Choose each row's `top_k` largest logits. Ties go to the lower index.

        With `e = exp(logit - best logit)`, a choice's weight is

            sigmoid       sigmoid(logit)
            softmax       e / (the sum of e over all experts)
            renormalised  e / (the sum of e over the chosen, best first)

        and then times its expert's entry in `factors`, [1, experts].
        """

    def grouped_linear(
        self,
        x: Tensor,
        experts: Experts,
        routes: Routes,
        *,
        activation: Activation | None = None,
        weighted: bool = False,
    ) -> Tensor:
        """A row for each choice, with the bits that `linear` gives with its expert.

        `x` has a row for each choice, or one that each routed row's choices share.
        Only gated experts take an `activation`. If `weighted`, a choice's input is first multiplied
        by its weight.
        """

    def add_routed(
        self, residual: Tensor, y: Tensor, routes: Routes, *, weighted: bool = False
    ) -> Tensor:
        """From a row of `residual`, `out = fma(y[choice], weight, out)` for its choices, best
        first. The weight is 1 unless `weighted`."""

    # Attention

    def new_cache(self, blocks: int, kv_heads: int, head_dim: int, depth: float = 0.0) -> Cache:
        """Its slots hold anything, NaN included, until they are stored."""

    def store(self, cache: Cache, keys: Tensor, values: Tensor, slots: Indices) -> None: ...

    def plan_attention(
        self, visibility: Visibility, heads: int, kv_heads: int
    ) -> AttentionPlan: ...

    def attend(
        self,
        queries: Tensor,
        cache: Cache,
        plan: AttentionPlan,
        bias: ScoreBias | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Softmax attention. Scores are scaled by 1 / sqrt(head_dim), and then gain their `bias`.
        Keys out of range have no effect.

        `sinks` is [1, heads], in units of log 2: the score of one more key, which comes first and
        whose value is zero.
        """

    # Recurrence. `runs` has four numbers for each sequence: its first row, the end of its rows, the
    # slot that holds its state before them (-1 for zeros), and another slot for the state after.

    def state_bytes(self, shape: Recurrence) -> int:
        """Of one slot."""

    def new_states(self, slots: int, shape: Recurrence, depth: float = 0.0) -> States:
        """Its slots hold anything, NaN included, until they are written."""

    def convolve(self, x: Tensor, taps: Tensor, states: States, runs: Indices) -> Tensor:
        """`silu` of one chain of multiply-adds over each channel's last inputs, oldest first.

        `taps` is [taps, channels], and its last row is for the current input.
        """

    def delta_rule(
        self, inputs: Sequence[Tensor], rates: Tensor, states: States, runs: Indices
    ) -> Tensor:
        """One row after another, for each value head and its state S, [key_dim, value_dim]:

            decay = exp(-rate * softplus(a + bias))
            change = (value - decay * (key @ S)) * sigmoid(b)
            S = fma(outer(key, change), S * decay)
            result = query @ S

        `inputs` are the queries, keys, values and gates. The last holds each head's `a`, then each
        one's `b`. `rates` is [2, value_heads]: the rates, then
        the biases. Each `@` is one chain of multiply-adds, ascending.
        """

    # Sampling

    def sample(self, logits: Tensor, draws: Sequence[Draw], vocabulary: int) -> list[Pick]:
        """One pick a draw, leaving `logits` unchanged. Ids from `vocabulary` up are padding:
        they count in the softmax, but are never drawn."""
