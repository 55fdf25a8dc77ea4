"""The checks that every architecture passes on every back end: truth and invariance."""

import contextlib
import random
from dataclasses import dataclass

import numpy as np
import pytest

from samebits import LLM, SamplingParams
from samebits.audit.stepping import new_engine, steps
from samebits.chat.templates.renderer import ChatOptions
from samebits.device.protocol import BLOCK_SIZE
from samebits.outputs import PoolingRequestOutput, label_digest
from samebits.runtime.variant import load_variant
from samebits.settings import EngineSettings
from tests.support.pictures import noise, user

_WORDS = "the red bread is in a blue square of water and you are one two three café ?"


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=count))


def conversations(takes_images):
    """The shortest come first. Generating after them crosses every chunk, floor and window."""
    texts = [[user("Hi")], [{"role": "system", "content": "Be brief."}, user(words(150))]]
    if not takes_images:
        return texts
    wide, tall, large, small = noise(45, 14, 1), noise(17, 61, 2), noise(70, 55, 3), noise(9, 7, 4)
    answer = {"role": "assistant", "content": "A red square."}
    return [
        texts[0],
        [user(wide, "What is this?")],
        [user("One ", small, large, " and two ", tall, "?")],
        [user(tall, "What?"), answer, user("And?"), answer, user(large, "This one?")],
        texts[1],
    ]


def largest_error(llm, reference, chats, max_tokens):
    """The largest gap in log-probability. Prompt ids and greedy tokens must be the same."""
    vocabulary = reference.model.config.get_text_config().vocab_size
    # The reference would take a generated placeholder for another image.
    placeholder = getattr(reference.model.config, "image_token_id", vocabulary)
    barred = [placeholder] if placeholder < vocabulary else []
    params = SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=5,
        prompt_logprobs=5,
        logit_bias=dict.fromkeys(barred, -100),
    )
    gaps = []
    for chat, result in zip(chats, llm.chat(chats, params), strict=True):
        inputs, output = reference.encode(chat), result.outputs[0]
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        expected = reference.logprobs(inputs, output.token_ids[:-1])
        choices = expected[-max_tokens:, : len(reference.tokenizer)].copy()
        choices[:, barred] = -np.inf
        assert output.token_ids == choices.argmax(axis=1).tolist()
        for row, entries in zip(
            expected, result.prompt_logprobs[1:] + output.logprobs, strict=True
        ):
            gaps += [entry.logprob - row[token] for token, entry in (entries or {}).items()]
    return np.abs(gaps).max()


def check_truth(checkpoint, reference, *, count=None, max_tokens=40, tolerance=1e-3, **settings):
    """`count` limits the number of conversations, for slow back ends."""
    with LLM(checkpoint, **{"dtype": "float32", "device": "cpu"} | settings) as llm:
        chats = conversations(hasattr(reference.model.config, "vision_config"))[:count]
        assert largest_error(llm, reference, chats, max_tokens) < tolerance


def assert_disagrees(checkpoint, reference):
    with pytest.raises(AssertionError):
        check_truth(checkpoint, reference, count=3, max_tokens=4)


@dataclass
class Coverage:
    """What the trials really went through, so that a test cannot pass by varying nothing."""

    preemptions: int = 0
    cached_tokens: int = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    reruns: int = 0
    cuts_in_images: int = 0
    preemptions_in_images: int = 0


def random_requests(variant, rng, count, longest):
    """Greedy and sampled chats that often share a prefix or an image."""
    shared = words(longest // 2, seed=1)
    pictures = [noise(45, 14, 1), noise(17, 40, 2), noise(9, 7, 3)] if variant.takes_images else []
    requests = []
    for index in range(count):
        parts = [shared] * rng.randint(0, 1) + rng.sample(
            pictures, rng.randint(0, len(pictures[1:]))
        )
        parts += [words(rng.randint(1, longest), rng.random())]
        sampled = {
            "temperature": rng.choice([0.3, 1.0, 1.5]),
            "top_p": rng.choice([1, 0.9]),
            "top_k": rng.choice([0, 20]),
            "min_p": rng.choice([0, 0.05]),
            "n": rng.choice([1, 1, 2]),
            "presence_penalty": rng.choice([0, 0.5]),
            "repetition_penalty": rng.choice([1, 1.2]),
            "stop": rng.choice([None, ["e ", "an"]]),
        }
        # A choice among a few tokens repeats itself, so that drafts both hit and miss.
        repetitive = {"temperature": 1.0, "logit_bias": {70: 22, 71: 20}, "frequency_penalty": 0.05}
        params = SamplingParams(
            seed=rng.getrandbits(64),
            max_tokens=rng.randint(longest // 3, longest),
            prompt_logprobs=rng.choice([None, None, 1]),
            **[sampled, {"temperature": 0}, repetitive][index % 3],
        )
        requests.append(variant.prepare_chat([user(*parts)], params, ChatOptions()))
    return requests


def run_by_steps(variant, engine, requests, arrivals, coverage=None):
    """Drive an engine on this thread, so that each request arrives at exactly its step."""
    tickets, cut = [variant.new_ticket(request) for request in requests], []
    for _ in steps(engine, tickets, arrivals):
        if coverage:
            coverage.preemptions_in_images += sum(c in engine.scheduler.waiting for c in cut)
            cut = [choice for choice in engine.scheduler.running if _is_cut_in_an_image(choice)]
            coverage.cuts_in_images += len(cut)
    scheduler = engine.scheduler
    for holder in filter(None, [scheduler, scheduler.windows, scheduler.states]):
        assert holder.pool.available == holder.pool.size
    return [ticket.future.result(timeout=0) for ticket in tickets]


def _is_cut_in_an_image(choice):
    """Whether some of the prompt's tokens that use an image are computed, and some are not."""
    edge, prompt = choice.computed, choice.request.prompt
    assert prompt.next_break(edge) == edge  # so Gemma's images are cut only between their crops
    sides = [(0, edge), (edge, len(prompt.token_ids))]
    return any(all(len(span.uses(*side)[0]) for side in sides) for span in prompt.spans)


def digests(results):
    """With those of the labels' weights, where there are any."""
    return [
        [r.digest]
        if isinstance(r, PoolingRequestOutput)
        else [label_digest(o.digest, o.label_logprobs) if o.probs else o.digest for o in r.outputs]
        for r in results
    ]


def check_invariance(
    checkpoint,
    *,
    trials=12,
    count=8,
    longest=45,
    seed=0,
    variants=None,
    chunks=None,
    make=random_requests,
    **settings,
):
    """Every request's digests in random company equal those of its plain solo run.

    `variants` lists settings, such as thread counts, that need a model of their own.
    """
    rng, coverage = random.Random(seed), Coverage()
    with contextlib.ExitStack() as stack:
        loaded = []
        for variant in variants or [{"threads": 1}, {"threads": 2}, {"threads": 5}]:
            chosen = {"device": "cpu", "kv_cache_tokens": 2048} | settings | variant
            loaded.append(load_variant(checkpoint, EngineSettings(**chosen)))
            stack.callback(loaded[-1].close)
        requests = make(loaded[0], rng, count, longest)
        plain = new_engine(loaded[0], prefix_caching=False, draft_tokens=0, recordings=0)
        solo = [run_by_steps(loaded[0], plain, [request], [0])[0] for request in requests]
        needed = max(len(r.prompt.token_ids) + r.sampling.max_tokens for r in requests)

        for trial in range(trials):
            variant = loaded[(trial + 1) % len(loaded)]
            engine = new_engine(
                variant,
                sequences=rng.choice([2, 5, 64]),
                batched_tokens=rng.choice(chunks or [3, 7, 16, 33, 512]),
                cache_blocks=-(-needed // BLOCK_SIZE) + rng.choice([0, 1, 3, 40]),
                image_bytes=rng.choice([1, 30_000, 10**9, 10**9]),
                prefix_caching=trial % 4 != 3,
                draft_tokens=rng.choice([0, 2, 8]),
                spare_rows=rng.choice([8, 64]),
                window_blocks=[0, 7, 1000][trial % 3],
                states=variant.engine.limits.states and [40, 4, 9, 2, 200][trial % 5],
            )
            for _ in range(rng.randint(1, 2)):  # the second round finds a warm cache
                picked = rng.choices(range(count), k=count)
                arrivals = [rng.choice([0, rng.randint(0, longest)]) for _ in picked]
                batch = [requests[index] for index in picked]
                results = run_by_steps(variant, engine, batch, arrivals, coverage)
                assert digests(results) == digests(solo[i] for i in picked), (trial, engine.limits)
                coverage.cached_tokens += sum(getattr(r, "num_cached_tokens", 0) for r in results)
            counters = engine.counters
            coverage.preemptions += engine.scheduler.preemptions
            coverage.reruns += engine.counters.rerun_passes
            coverage.accepted_drafts += counters.accepted_tokens
            coverage.rejected_drafts += counters.drafted_tokens - counters.accepted_tokens
    return coverage


def check_scoring_equals_generation(llm, chat, max_tokens=40):
    """The log-probabilities that tokens were generated with are those that scoring them gives."""
    params = SamplingParams(
        temperature=1, seed=3, max_tokens=max_tokens, logprobs=3, ignore_eos=True
    )
    (result,) = llm.chat(chat, params)
    output = result.outputs[0]
    parts = [p for m in chat if isinstance(m["content"], list) for p in m["content"]]
    prompt = {
        "prompt_token_ids": result.prompt_token_ids + output.token_ids,
        "multi_modal_data": {"image": [part["image"] for part in parts if "image" in part]},
    }
    (scored,) = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=3))
    assert scored.prompt_logprobs[-max_tokens:] == output.logprobs


def check_preemption_inside_an_image(variant):
    """An older request outgrows its block while a newer one is part way through an image."""
    params = SamplingParams(
        temperature=1, seed=1, max_tokens=12, ignore_eos=True, prompt_logprobs=0
    )
    older = variant.prepare_raw({"prompt_token_ids": [5] * (BLOCK_SIZE - 6)}, params)
    newer = variant.prepare_chat([user(noise(45, 40), words(20))], params, ChatOptions())
    requests, (span,) = [older, newer], newer.prompt.spans
    solo = [run_by_steps(variant, new_engine(variant), [r], [0])[0] for r in requests]
    blocks, coverage = 1 + -(-len(newer.prompt.token_ids) // BLOCK_SIZE), Coverage()
    for chunk in range(2, 4 + int(span.positions[-1]) // 6):
        engine = new_engine(
            variant,
            cache_blocks=blocks,
            batched_tokens=chunk,
            draft_tokens=0,
            prefix_caching=False,
        )
        run_by_steps(variant, engine, [newer], [0])  # so that no step goes on encoding the image
        assert digests(run_by_steps(variant, engine, requests, [0, 0], coverage)) == digests(solo)
    assert coverage.preemptions_in_images
