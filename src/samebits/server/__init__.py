"""The HTTP server: OpenAI's routes and a chat page, over one engine in one process."""

import logging

log = logging.getLogger("samebits.server")
