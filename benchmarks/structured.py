"""Tokens per second of a batch under schemas, beside the same batch without them.

    python -m benchmarks.structured

Both generate the same number of tokens from the same prompts. Speculation is off by default, since
forced tokens would flatter the constrained batch.
"""

import argparse
import itertools
import time

from benchmarks.common import SMOLLM, alternate
from samebits import LLM, SamplingParams, StructuredOutputsParams

TOPICS = ["bread", "tides", "chess", "maps", "owls", "glass", "tea", "trains"]
# A new bound for every request, so that each one pays for compiling its schema.
_bounds = itertools.count(1000)


def schema():
    """Too long to finish, and with the usual mixture of strings, choices and numbers."""
    fields = {
        "title": {"type": "string", "maxLength": 40},
        "kind": {"enum": ["fact", "opinion", "question"]},
        "year": {"type": "integer", "minimum": 0, "maximum": next(_bounds)},
        "text": {"type": "string"},
    }
    note = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "array", "items": note, "minItems": 100}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculative-tokens", type=int, default=0)
    arguments = parser.parse_args()
    llm = LLM(arguments.model, speculative_tokens=arguments.speculative_tokens)
    topics = itertools.islice(itertools.cycle(TOPICS), arguments.requests)
    chats = [[{"role": "user", "content": f"Write notes on {topic} as JSON."}] for topic in topics]

    def run(constrained, tokens=arguments.tokens):
        params = [
            SamplingParams(
                temperature=0.8,
                seed=row,
                max_tokens=tokens,
                ignore_eos=not constrained,
                structured_outputs=StructuredOutputsParams(json=schema()) if constrained else None,
            )
            for row in range(len(chats))
        ]
        start = time.perf_counter()
        results = llm.chat(chats, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert all(len(result.outputs[0].token_ids) == tokens for result in results)
        return seconds

    run(True, tokens=2)  # caches the prompts and indexes the vocabulary
    contenders = {"free": lambda: run(False), "constrained": lambda: run(True)}
    seconds = alternate(contenders, arguments.rounds)
    for name, taken in seconds.items():
        print(f"{name}: {len(chats) * arguments.tokens / taken:.0f} tokens/s")
    print(f"constrained / free: {seconds['free'] / seconds['constrained']:.1%}")


if __name__ == "__main__":
    main()
