"""Gemma 4's marks of turns, thoughts and calls."""

from samebits.families.family import CallFormat, ThinkingMarks
from samebits.util.validation import Json

_QUOTE = '<|"|>'


def _text_first(turn: Json) -> list[Json]:
    """The template prints a turn's text after the results of its calls, and then ends the turn
    that the model is to go on with."""
    if not turn["content"].strip():
        return [turn]
    calling = {"role": turn["role"], "tool_calls": turn["tool_calls"]}
    return [turn | {"tool_calls": None}, calling]


THINKING = ThinkingMarks("<|channel>", "<channel|>", heading="thought\n", recurs=True)
CALLS = CallFormat(
    "",
    "<|tool_call>",
    "<tool_call|>",
    needs_marks=True,
    style="quoted",
    quote=_QUOTE,
    replayed=_text_first,
)
# GGUF files flag these as plain text.
CONTROL_TOKENS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", _QUOTE),
    *("<|tool_response>", "<tool_response|>"),
)
END_TOKENS = ("<eos>", "<turn|>", "<|tool_response>")
