"""Qwen2 with rope on three axes, each of which turns one section of a head's pairs."""

from samebits.checkpoint.config import Config
from samebits.families.qwen2.text import qwen2_layers
from samebits.families.qwen2_5_vl.tower import Tower, TowerSettings
from samebits.layers.decoder import Decoder, TextShape, text_section
from samebits.layers.weights import Weights


class Qwen25Vl(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        text = text_section(config) if "text_config" in config else config  # as it was published
        shape = TextShape.read(
            text, eps=1e-5, theta=1_000_000.0, sections=(16, 24, 24), interleaved=False
        )
        load_layer = qwen2_layers(text.with_defaults({"max_window_layers": 80}), shape, 4096)
        tower = TowerSettings.read(config.section("vision_config"))
        body = weights.first_of("model.language_model", "model")
        super().__init__(shape, body, weights["lm_head"], load_layer)
        self.vision = Tower(tower, weights.first_of("visual", "model.visual"), shape.width)
