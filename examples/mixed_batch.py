"""Short and long prompts in one batch, and then each alone. The digests are the same."""

import textwrap

from samebits import LLM, SamplingParams

DIARY = " ".join(
    f"On day {day} the bakery sold {day * 7 % 50 + 20} loaves." for day in range(1, 41)
)
QUESTIONS = [
    "Hi!",
    "What is the capital of Portugal?",
    "Explain tides in two sentences.",
    f"{DIARY}\n\nWhat does this shop sell?",
]

chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
params = SamplingParams(temperature=0, max_tokens=60)

# With the prefix cache off, the second pass really computes everything again.
with LLM("HuggingFaceTB/SmolLM2-360M-Instruct", enable_prefix_caching=False) as llm:
    for question, chat, result in zip(QUESTIONS, chats, llm.chat(chats, params), strict=True):
        batched, alone = result.outputs[0], llm.chat(chat, params)[0].outputs[0]
        print(f"\n> {textwrap.shorten(question, 60)} ({len(result.prompt_token_ids)} tokens)")
        print(textwrap.fill(batched.text, 90))
        print(f"  in the batch: {batched.digest}\n  alone:        {alone.digest}")
        if batched.digest != alone.digest:
            raise SystemExit("The digests differ.")
