"""transformers as a peer, in float32."""

import functools
import time
from typing import Any

import torch
import transformers

Prompts = list[dict[str, list[int]]]


@functools.cache
def text_model(name: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None  # lengths are fixed
    return model


def padded_generate(name: str, prompts: Prompts, new: list[int]) -> None:
    """One left-padded batch, which runs until its longest answer is done."""
    rows = [prompt["prompt_token_ids"] for prompt in prompts]
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    output = text_model(name).generate(
        ids, attention_mask=ids != 0, max_new_tokens=max(new), do_sample=False, pad_token_id=0
    )
    assert output.shape[1] == width + max(new)


def continuous_batching(name: str, prompts: Prompts, new: list[int]) -> float:
    """Seconds, not counting its set-up, which changes the model and so needs a copy."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=160, max_batch_tokens=512)
    with model.continuous_batching_context_manager(
        generation_config=settings, continuous_batching_config=batching
    ) as manager:
        manager.add_request([1000], max_new_tokens=2)
        manager.get_result(timeout=3600)
        start = time.perf_counter()
        for prompt, count in zip(prompts, new, strict=True):
            manager.add_request(prompt["prompt_token_ids"], max_new_tokens=count)
        generated = [len(manager.get_result(timeout=3600).generated_tokens) for _ in prompts]
        seconds = time.perf_counter() - start
    assert sorted(generated) == sorted(new)
    return seconds


def image_question(name: str, messages: list[Any], new: int) -> Any:
    """A function that answers the question, from the picture's pixels on."""
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pixels = Idefics3ImageProcessorPil.from_pretrained(name)
    processor = transformers.Idefics3Processor(pixels, tokenizer, model.model.image_seq_len)
    images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]

    def answer() -> None:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = processor(text=[text], images=[images], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=new, min_new_tokens=new, do_sample=False)

    return answer
