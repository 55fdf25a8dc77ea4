"""A thinking block's signature proves nothing here, and none is checked.

It carries the thought of a block that is not to show it, since the server stores nothing.
"""

import base64

from samebits.util.validation import field_error

_OURS = "samebits:"


def signature_with(hidden_thought: str) -> str:
    return _OURS + base64.b64encode(hidden_thought.encode()).decode()


def thought_in(signature: object, where: str) -> str | None:
    """None for another server's signature."""
    if not isinstance(signature, str) or not signature.startswith(_OURS):
        return None
    try:
        return base64.b64decode(signature.removeprefix(_OURS), validate=True).decode()
    except ValueError:
        raise field_error(where, "is damaged. Send the block back as it came") from None
