"""Whose token ids `/v1/embeddings` has been sent.

LangChain turns each text into the ids of OpenAI's own tokenizer, whatever the server. Taken for the
model's, they would give vectors that look right and mean nothing.
"""

from typing import Any

from samebits.chat.prompts.passages import Passages
from samebits.errors import InvalidRequestError
from samebits.util.validation import field_error

_VOCABULARY = "cl100k_base"
_PARTS_OF_CHARACTERS = range(94, 110)  # bytes that start no text in that vocabulary
_ADVICE = "Send texts, as LangChain does with check_embedding_ctx_length=False"


def as_meant(inputs: list[Any], passages: Passages) -> list[Any]:
    """With OpenAI's ids turned back into texts."""
    of_ids = [each for each in inputs if isinstance(each, list) and set(map(type, each)) == {int}]
    if len(of_ids) < len(inputs) or all(_are_own(ids, passages) for ids in of_ids):
        return inputs
    import tiktoken  # which downloads the vocabulary once

    try:
        openai = tiktoken.get_encoding(_VOCABULARY)
    except (OSError, ValueError):
        raise InvalidRequestError(
            "input has token ids that are not this model's, and OpenAI's vocabulary cannot be "
            f"downloaded to read them. {_ADVICE}",
            param="input",
        ) from None
    texts = []
    for row, ids in enumerate(of_ids):
        try:
            texts.append(openai.decode(ids))
            is_theirs = openai.encode_ordinary(texts[-1]) == ids
        except (KeyError, OverflowError):
            is_theirs = False
        if not is_theirs:
            problem = "has token ids that are neither OpenAI's nor those that /tokenize gives"
            raise field_error(f"input[{row}]", f"{problem}. {_ADVICE}")
    return texts


def _are_own(ids: list[int], passages: Passages) -> bool:
    """They have the model's special tokens. Where a text of OpenAI's could start and end with the
    same numbers, they must also be what the model's tokenizer makes of their own text."""
    tokenizer = passages.tokenizer
    if (inner := passages.unframed(ids)) is None or not 0 <= min(ids) <= max(ids) < tokenizer.size:
        return False
    if len(inner) < len(ids) and ids[0] in _PARTS_OF_CHARACTERS:
        return True
    return tokenizer.encode(tokenizer.with_control_tokens(tokenizer.readable(inner))) == inner
