"""What Gemma 4's config says of each layer."""

from dataclasses import dataclass, replace

from samebits.checkpoint.config import Config
from samebits.layers.decoder import TextShape
from samebits.layers.rope import RopeTable, rope_settings
from samebits.layers.sliding import layer_types
from samebits.layers.step import Reach

FULL, SLIDING = "full_attention", "sliding_attention"
DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


@dataclass(frozen=True)
class LayerPlan:
    shape: TextShape
    reach: Reach
    inner: int  # of its dense MLP
    has_values: bool  # otherwise they are made of its keys
    lender: int | None  # the layer whose cache it reads, if it has none of its own


def plan_layers(config: Config, shape: TextShape) -> list[LayerPlan]:
    """`shape` is that of a sliding layer."""
    kinds = [*layer_types(config, SLIDING, 6)[:-1], FULL]
    first_shared = shape.layers - config.integer("num_kv_shared_layers", 0)
    lenders = {kind: index for index, kind in enumerate(kinds[:first_shared])}
    if not 0 < first_shared <= shape.layers or lenders.keys() != set(kinds):
        raise config.fault("num_kv_shared_layers", "a layer of each kind must keep its own keys")
    keys_are_values = config.flag("attention_k_eq_v", False)
    # An image's tokens see each other only in sliding layers.
    reaches = {FULL: Reach(is_causal=True), SLIDING: Reach(window=config.size("sliding_window"))}
    shapes = {SLIDING: shape, FULL: _full_shape(config, shape, kinds, keys_are_values)}
    inner, is_doubled = config.size("intermediate_size"), config.flag("use_double_wide_mlp", False)
    return [
        LayerPlan(
            shape=shapes[kind],
            reach=reaches[kind],
            inner=inner * (2 if is_doubled and index >= first_shared else 1),
            has_values=kind == SLIDING or not keys_are_values,
            lender=lenders[kind] if index >= first_shared else None,
        )
        for index, kind in enumerate(kinds)
    ]


def _full_shape(
    config: Config, shape: TextShape, kinds: list[str], keys_are_values: bool
) -> TextShape:
    if "per_layer_config" in config:
        own = _full_layers_settings(config, kinds)
        head_dim = own.few("head_dim", shape.head_dim)
        kv_heads = own.size("num_key_value_heads", shape.kv_heads)
    else:
        head_dim = config.few("global_head_dim", 512)
        kv_heads = config.size("num_global_key_value_heads", shape.kv_heads)
        kv_heads = kv_heads if keys_are_values else shape.kv_heads
    if shape.heads % kv_heads or head_dim % 2:
        problem = f"global layers cannot share {kv_heads} heads of keys of size {head_dim}"
        raise config.fault("num_attention_heads", problem)
    rope = rope_settings(config, 1_000_000.0, layer_type=FULL, proportional=True)
    return replace(shape, kv_heads=kv_heads, head_dim=head_dim, rope=RopeTable(rope, head_dim))


def _full_layers_settings(config: Config, kinds: list[str]) -> Config:
    """Newer configs list, by each layer's number, how it differs from the whole model."""
    listed = config.section("per_layer_config")
    names = {int(name): name for name in listed.values if name.isdecimal()}
    layers = [listed.section(names.get(index, "")) for index in range(len(kinds))]
    expected = [layers[-1].values if kind == FULL else {} for kind in kinds]
    is_known = layers[-1].values.keys() <= {"head_dim", "num_key_value_heads"}
    if not is_known or len(names) < len(listed.values) or [e.values for e in layers] != expected:
        problem = "it may only set head_dim and num_key_value_heads, alike for all global layers"
        raise config.fault("per_layer_config", problem)
    return layers[-1]
