"""Which parts of the fingerprint an answer relies on. A change in the others cannot touch it."""

from collections.abc import Iterable, Mapping

from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.openai_lines import as_chat
from samebits.openai_api import COMPLETIONS_URL
from samebits.openai_api.bodies import ChatBody

_FOR_IMAGES = {"pillow", "image_settings", "mmproj"}
_FOR_GRAMMARS = {"llguidance"}
_FOR_CHATS = {"chat_template"}
_CONSTRAINTS = [name for name in ChatBody.model_fields if name.startswith(("guided", "structured"))]


def unused_parts(rows: Iterable[Row]) -> set[str]:
    """Those that none of the rows relies on. Every other part counts for every row."""
    unused = _FOR_IMAGES | _FOR_GRAMMARS | _FOR_CHATS
    for row in rows:
        if row.images:
            unused -= _FOR_IMAGES
        if _has_grammar(row):
            unused -= _FOR_GRAMMARS
        if row.raw_prompt is None and row.url != COMPLETIONS_URL and not row.error:
            unused -= _FOR_CHATS
        if not unused:
            break
    return unused


def _has_grammar(row: Row) -> bool:
    asked = chat if isinstance(chat := as_chat(row.url, row.body), Mapping) else row.tool_options
    return bool(
        (row.params and row.params.structured_outputs)
        or any(asked.get(name) is not None for name in _CONSTRAINTS)
        or asked.get("response_format") not in (None, {"type": "text"})
        or (asked.get("tools") and asked.get("tool_choice") != "none")
    )
