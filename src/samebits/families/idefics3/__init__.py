"""Idefics3 and SmolVLM: a SigLIP encoder whose features replace placeholders in a Llama."""

from samebits.families.family import Architecture, Family
from samebits.families.idefics3.gguf import Idefics3Projector
from samebits.families.idefics3.text import Idefics3, Idefics3Tiler

FAMILY = Family(
    architectures={"idefics3": Architecture(Idefics3, Idefics3Tiler)},
    gguf_projectors=[Idefics3Projector],
    end_tokens=("<end_of_utterance>",),
)
