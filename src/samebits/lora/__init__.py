"""A package, so that `from samebits.lora.request import LoRARequest` reads as it does in vLLM."""
