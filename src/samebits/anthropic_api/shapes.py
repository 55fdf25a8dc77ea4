"""Errors and models, as Anthropic's clients expect them."""

import datetime

from samebits.anthropic_api.body import THREADS_ARE_NOT_KEPT
from samebits.openai_api import error_body, error_status
from samebits.util.validation import Json

_TYPE_OF_STATUS = {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error(error: BaseException) -> Json:
    """It keeps `code` and `param`, which Anthropic's lack."""
    body = error_body(error)["error"]
    body["type"] = _TYPE_OF_STATUS.get(error_status(error), body["type"])
    if body["code"] == "context_length_exceeded":  # Claude Code goes by these words
        body["message"] = f"prompt is too long: {body['message']}"
    if body["code"] == THREADS_ARE_NOT_KEPT:
        body["details"] = {"error_code": body["code"]}
    return {"type": "error", "error": body}


def anthropic_card(card: Json) -> Json:
    """What a model's entry in `/v1/models` needs besides OpenAI's fields."""
    return {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.datetime.fromtimestamp(card["created"], datetime.UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }
