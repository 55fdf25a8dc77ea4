"""GGUF files, presented as the configs, tokenizer and tensors that transformers would save."""
