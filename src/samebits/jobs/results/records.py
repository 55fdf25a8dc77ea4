"""A result as the JSON record that `generate --json` prints and `batch` stores.

Nothing in it depends on time, scheduling or the machine.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from samebits.checkpoint.fingerprint import Fingerprint
from samebits.outputs import CompletionOutput, Logprob, PoolingRequestOutput, RequestOutput

POOLED_FIELDS = {"embed": "embedding", "score": "score", "classify": "label"}
"""By task: the field that stands in place of `text`."""
# Some readers break lines at the first three, and UTF-8 cannot hold a lone surrogate.
_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def encode_record(record: Mapping[str, Any]) -> bytes:
    """One line of strict JSON in UTF-8, with its newline."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:  # a model can write a number such as 1e999, which parses as infinity
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
        text = json.dumps(finite, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"


def result_record(result: RequestOutput) -> dict[str, Any]:
    """The first choice stands at the top level. With several, all stand under `choices`."""
    record = _choice_record(result.outputs[0])
    record["usage"] = {
        "prompt_tokens": len(result.prompt_token_ids),
        "completion_tokens": sum(len(output.token_ids) for output in result.outputs),
    }
    if reasoning_tokens := sum(output.reasoning_tokens for output in result.outputs):
        record["usage"]["reasoning_tokens"] = reasoning_tokens
    record |= {"seed": result.seed, "fingerprint": str(result.fingerprint)}
    record |= adapter_fields(result.fingerprint)
    if len(result.outputs) > 1:
        record["choices"] = [{"index": o.index, **_choice_record(o)} for o in result.outputs]
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = _logprob_records(result.prompt_logprobs)
    if result.warnings:
        record["warnings"] = result.warnings
    return record


def pooled_record(result: PoolingRequestOutput[Any]) -> dict[str, Any]:
    record = dict(vars(output := result.outputs))
    if labels := record.pop("labels", None):
        record = {
            "label": output.label,
            **record,
            "probs": dict(zip(labels, output.probs, strict=True)),
        }
    record |= {
        "usage": {"prompt_tokens": len(result.prompt_token_ids)},
        "fingerprint": str(result.fingerprint),
    }
    if result.warnings:
        record |= {"truncated_tokens": result.truncated_tokens, "warnings": result.warnings}
    return record


def adapter_fields(fingerprint: str) -> dict[str, str]:
    """The hash of the adapter's content, if there is one."""
    digest = fingerprint.parts.get("adapter") if isinstance(fingerprint, Fingerprint) else None
    return {"adapter_hash": digest} if digest else {}


def _choice_record(output: CompletionOutput) -> dict[str, Any]:
    is_model = hasattr(output.parsed, "model_dump")
    record = {
        "text": output.text,
        "finish_reason": output.finish_reason,
        "parsed": json.loads(output.text) if is_model else output.parsed,
        "digest": output.digest,
    }
    if output.probs is not None:
        record["probs"] = output.probs
    if output.reasoning is not None:
        record["reasoning"] = output.reasoning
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
