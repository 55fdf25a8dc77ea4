"""OpenAI's formats, free of any web framework, so that the server and batch jobs share them."""

from samebits.openai_api.call import CHAT_URL, COMPLETIONS_URL, Call, prepare
from samebits.openai_api.errors import error_body, error_status

__all__ = ["CHAT_URL", "COMPLETIONS_URL", "Call", "error_body", "error_status", "prepare"]
