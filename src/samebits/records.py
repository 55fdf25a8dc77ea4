"""A result as the JSON record that `generate --json` prints and `batch` stores.

Nothing in it depends on time, scheduling or the machine.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from samebits.outputs import CompletionOutput, Logprob, RequestOutput


def result_record(result: RequestOutput) -> dict[str, Any]:
    """The first choice stands at the top level. With several, all stand under `choices`."""
    record = _choice_record(result.outputs[0])
    record["usage"] = {
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": sum(len(output.token_ids) for output in result.outputs),
    }
    record |= {"seed": result.seed, "fingerprint": str(result.fingerprint)}
    if len(result.outputs) > 1:
        record["choices"] = [{"index": o.index, **_choice_record(o)} for o in result.outputs]
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = _logprob_records(result.prompt_logprobs)
    return record


def _choice_record(output: CompletionOutput) -> dict[str, Any]:
    record = {
        "text": output.text,
        "finish_reason": output.finish_reason,
        "parsed": output.parsed,
        "digest": output.digest,
    }
    if output.logprobs is not None:
        record["logprobs"] = _logprob_records(output.logprobs)
    if output.tool_calls:
        record["tool_calls"] = output.tool_calls
    return record


def _logprob_records(tokens: Sequence[Mapping[int, Logprob] | None]) -> list[Any]:
    """For each token, a list that starts with the token itself and goes on with its rivals."""
    return [
        entries and [{"token_id": id_, **asdict(logprob)} for id_, logprob in entries.items()]
        for entries in tokens
    ]
