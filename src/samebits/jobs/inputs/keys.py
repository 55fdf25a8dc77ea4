"""What tells requests apart. Under one fingerprint, equal keys mean equal answers."""

import hashlib
import json

from PIL import Image

from samebits.jobs.inputs.rows import Row, as_json
from samebits.jobs.settings import JobSettings
from samebits.params import SamplingParams

# Unset fields stay out, so that a later release may add some.
_UNSET = {k: v for k, v in vars(SamplingParams()).items() if k not in ("seed", "cache_salt")}


def request_key(row: Row, settings: JobSettings) -> str | None:
    """Of a row whose images have been read, and without its seed. None if it has a fault."""
    contents = [image.content for image in row.images]
    if row.error or not all(isinstance(each, bytes | Image.Image) for each in contents):
        return None
    if row.body is not None:  # its answer repeats its id, and its seed comes from that
        asked = [row.id, row.url, row.body, row.adapter, settings.seed_for(row.id)]
    elif row.params is None:
        asked = [settings.task, row.texts, sorted(settings.sampling_params.items())]
    else:
        given = {k: v for k, v in vars(row.params).items() if v != _UNSET.get(k, v)}
        if structured := row.params.structured_outputs:
            given["structured_outputs"] = {
                k: v for k, v in vars(structured).items() if v is not None
            }
        asked = [row.raw_prompt, row.messages, row.tool_options, given]
    asked += [settings.chat_template, settings.chat_template_kwargs, settings.date]
    asked += [hashlib.sha256(_as_bytes(each)).hexdigest() for each in contents]
    # The order of keys counts: that of a schema's properties shapes the answer.
    return hashlib.sha256(json.dumps(asked, default=as_json).encode()).hexdigest()[:32]


def with_seed(key: str, row: Row) -> str:
    """The key of a request that samples."""
    return key if row.params is None else f"{key}:{seed_of(row)}"


def seed_of(row: Row) -> int:
    assert row.params and row.params.seed is not None
    return row.params.seed % 2**64


def _as_bytes(image: bytes | Image.Image) -> bytes:
    if isinstance(image, bytes):
        return image
    return repr([image.mode, image.size, image.getpalette(), image.info]).encode() + image.tobytes()
