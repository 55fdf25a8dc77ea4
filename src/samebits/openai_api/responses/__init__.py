"""OpenAI's Responses API, as a translation to and from chat completions. Nothing is stored."""

from samebits.openai_api.responses.body import NOTHING_IS_STORED, ResponsesBody
from samebits.openai_api.responses.call import RESPONSES_URL, Events, ResponsesCall

__all__ = ["NOTHING_IS_STORED", "RESPONSES_URL", "Events", "ResponsesBody", "ResponsesCall"]
