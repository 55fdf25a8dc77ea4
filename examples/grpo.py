"""Teach a model to answer briefly with TRL's GRPO, on rollouts from samebits.

    pip install trl
    python examples/grpo.py [MODEL] [STEPS]

Each step prints a hash of its rollouts' digests, and a second run prints the same ones. The probe
is one fixed request, so its digest changes only because the weights do.
"""

# ruff: noqa: E402
import hashlib
import os
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["bitsandbytes"] = None  # not used here, and importing it can download a binary

from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from samebits import LLM, SamplingParams

THINGS = ["fruit", "river", "bird", "colour", "city", "metal", "tree", "planet"]
SYSTEM = {"role": "system", "content": "Answer."}
CHATS = [[SYSTEM, {"role": "user", "content": f"Name a {thing}."}] for thing in THINGS]
MAX_TOKENS = 16


def brevity(completions, **_):
    return [-len(message["content"]) for (message,) in completions]


def logprobs_of(answer):
    pairs = zip(answer.token_ids, answer.logprobs, strict=True)
    return [entries[token].logprob for token, entries in pairs]


def sampled(seed):
    """From the model's own distribution, which is what GRPO assumes."""
    plain = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    return SamplingParams(seed=seed, max_tokens=MAX_TOKENS, logprobs=0, **plain)


def train(model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=4):
    def rollouts(prompts, trainer):
        """Each prompt comes once for every answer that its group needs."""
        llm.load_weights(trainer.model.named_parameters())
        step = trainer.state.global_step
        params = [sampled(step * len(prompts) + row) for row in range(len(prompts))]
        results = llm.chat(prompts, params, use_tqdm=False)
        answers = [result.outputs[0] for result in results]

        probe = llm.chat(CHATS[0], sampled(0), use_tqdm=False)[0].outputs[0]
        digest = hashlib.sha256("".join(answer.digest for answer in answers).encode()).hexdigest()
        length = sum(len(answer.text) for answer in answers) / len(answers)
        print(f"step {step}: rollouts {digest[:16]}, {length:4.1f} characters each;", end=" ")
        print(f"probe {probe.digest[:16]} {probe.text!r:.40}", flush=True)
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [answer.token_ids for answer in answers],
            "logprobs": [logprobs_of(answer) for answer in answers],
        }

    with (
        LLM(model, device="cpu", kv_cache_tokens=4096) as llm,
        tempfile.TemporaryDirectory() as out,
    ):
        config = GRPOConfig(
            out,
            max_steps=int(steps),
            learning_rate=5e-5,
            per_device_train_batch_size=8,
            num_generations=4,
            max_completion_length=MAX_TOKENS,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Dataset.from_dict({"prompt": CHATS})
        policy = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        trainer = GRPOTrainer(policy, brevity, config, dataset, rollout_func=rollouts)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    train(*sys.argv[1:])
