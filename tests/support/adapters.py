"""Random adapters that PEFT itself makes and saves, and PEFT's results with them."""

import math

import torch
import transformers

from tests.support.checkpoints import model_class
from tests.support.libraries import peft
from tests.support.reference import Reference

ADDED = ["<|plan|>", "<|act|>", "<|done|>"]


def make_adapter(base, folder, *, seed=0, adds_tokens=False, dtype=torch.float32, **options):
    config = transformers.AutoConfig.from_pretrained(base)
    model = model_class(config).from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(seed)
    if adds_tokens:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(ADDED)
        tokenizer.chat_template += "{% if add_generation_prompt %}<|plan|>{% endif %}"
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    lora = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, lora)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                is_factor = "lora_" in name and tensor.ndim == 2
                spread = 0.35 / math.sqrt(min(tensor.shape[-1], 72)) if is_factor else 0.05
                noise = spread * torch.randn(tensor.shape)
                tensor.copy_(noise if is_factor else tensor + noise)  # in place, as some are tied
    model.to(dtype).save_pretrained(folder, save_embedding_layers=adds_tokens or "auto")
    return folder


def peft_reference(base, folder):
    reference = Reference(base)
    if (folder / "tokenizer.json").exists():
        reference.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        reference.model.resize_token_embeddings(len(reference.tokenizer), mean_resizing=False)
    reference.model = peft.PeftModel.from_pretrained(reference.model, folder).get_base_model()
    return reference
