"""What the mmproj files of Idefics3 and SmolVLM hold. Their text model is a plain Llama's file."""

from typing import ClassVar

from samebits.checkpoint.gguf.layout import WantedTensors
from samebits.checkpoint.gguf.projector import Projector
from samebits.checkpoint.gguf.tensors import Wanted
from samebits.util.validation import Json


class Idefics3Projector(Projector):
    kind, body = "idefics3", "model.text_model."
    model_types: ClassVar = {"llama": "idefics3"}
    needed_tokens = ("<image>", "<fake_token_around_image>")

    def settings(self) -> Json:
        tower = self.tower_settings() | {"layer_norm_eps": self.eps}
        return {"scale_factor": self.scale_factor(2), "vision_config": tower}

    def image_settings(self) -> Json:
        """Older files do not record the size, which is four tiles in the published models."""
        edge = self.own.size("vision.preproc_image_size", 4 * self.image_size)
        return {"size": {"longest_edge": edge}}

    def tensors(self) -> WantedTensors:
        yield from self.siglip("model.vision_model")
        shape = (self.text_width, self.width * self.config["scale_factor"] ** 2)
        yield Wanted("model.connector.modality_projection.proj.weight", "mm.model.fc.weight", shape)
