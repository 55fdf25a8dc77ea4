"""A store as `ollama create` writes it."""

import hashlib
import json
from pathlib import Path

LIBRARY = "registry.ollama.ai/library"


def store_model(store, place, **layers):
    """Each layer is a file, a text or JSON data. Returns the manifest's file."""
    listed = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, given in layers.items():
        if isinstance(given, Path):
            content = given.read_bytes()
        else:
            content = (given if isinstance(given, str) else json.dumps(given)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
