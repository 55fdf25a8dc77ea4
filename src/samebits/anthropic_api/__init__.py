"""Anthropic's Messages API, as a translation to and from chat completions."""

from samebits.anthropic_api.body import MessagesBody
from samebits.anthropic_api.call import (
    COUNT_TOKENS_URL,
    MESSAGES_URL,
    MessageEvents,
    MessagesCall,
    count_tokens,
)
from samebits.anthropic_api.shapes import anthropic_card, anthropic_error

__all__ = [
    "COUNT_TOKENS_URL",
    "MESSAGES_URL",
    "MessageEvents",
    "MessagesBody",
    "MessagesCall",
    "anthropic_card",
    "anthropic_error",
    "count_tokens",
]
