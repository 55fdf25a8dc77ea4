"""OpenAI-compatible servers on loopback, with a toy model and the faults of real engines."""

import contextlib
import json
import math
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_WORDS = [f" {onset}{rhyme}" for onset in "bdfhlmps" for rhyme in ("at", "in", "op", "ug", "ell")]


class Sound:
    """`row` is a request's place in its batch, and `rows` is the batch's size."""

    models = ("toy",)
    refused = ()
    gives_logprobs = True

    def __init__(self, **settings):
        vars(self).update(settings)
        self.requests = []
        self.headers = []
        self.most_at_once = 0
        self._on_their_way = 0
        self._batch = []
        self._changed = threading.Condition()

    def logits(self, context, row, rows):
        rng = random.Random(context)
        return [rng.gauss(0, 3) for _ in _WORDS]

    def generator(self, body):
        return random.Random(body.get("seed"))

    def respond(self, body, row, rows):
        """A status, a body and perhaps headers."""
        if refused := [name for name in self.refused if name in body]:
            return 400, {"error": {"message": f"unknown field {refused[0]}"}}
        is_chat = "messages" in body
        listed = body.get("top_logprobs" if is_chat else "logprobs", 0)
        steps = list(self._generate(body, row, rows))
        text = "".join(word for word, _ in steps)
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        if self.gives_logprobs and body.get("logprobs"):
            choice["logprobs"] = (_chat_logprobs if is_chat else _text_logprobs)(steps, listed)
        return 200, {"choices": [choice | {"finish_reason": "length"}]}

    def expect(self):
        """The client has begun a request, which the open batch waits for."""
        with self._changed:
            self._on_their_way += 1

    def handle(self, body):
        with self._changed:
            self.requests.append(body)
            batch, row = self._batch, len(self._batch)
            batch.append(body)
            self.most_at_once = max(self.most_at_once, len(batch))
            self._on_their_way -= 1
            if self._on_their_way <= 0:
                self._batch = []
                self._changed.notify_all()
            assert self._changed.wait_for(lambda: self._batch is not batch, timeout=120)
        return self.respond(body, row, len(batch))

    def _generate(self, body, row, rows):
        context, rng = json.dumps(body.get("messages") or body["prompt"]), self.generator(body)
        for _ in range(body.get("max_tokens") or body["max_completion_tokens"]):
            logits = self.logits(context, row, rows)
            total = math.log(sum(map(math.exp, logits)))
            ranked = sorted(zip(_WORDS, logits, strict=True), key=lambda pair: -pair[1])
            scores = {word: logit - total for word, logit in ranked}
            word = ranked[0][0]
            if temperature := body["temperature"]:
                (word,) = rng.choices(_WORDS, [math.exp(x / temperature) for x in logits])
            yield word, scores
            context += word


class Drifting(Sound):
    """Rounds differently for each batch size."""

    size = 0.05

    def logits(self, context, row, rows):
        rng, size = random.Random(f"{rows} {context}"), self.size * (rows > 1)
        return [x + rng.uniform(-size, size) for x in super().logits(context, row, rows)]


class Garbling(Sound):
    """Every row but the first attends to something that is not its prompt."""

    def logits(self, context, row, rows):
        return super().logits("<pad>" * row + context, row, rows)


class Crashing(Sound):
    def respond(self, body, row, rows):
        if row:
            return 500, {"detail": "shape mismatch \x1b[2J"}
        return super().respond(body, row, rows)


class IgnoringSeeds(Sound):
    def generator(self, body):
        return random.Random(len(self.requests))


class Canned(Sound):
    reply = None

    def respond(self, body, row, rows):
        return self.reply


def _chat_logprobs(steps, listed):
    def entry(word, scores):
        return {"token": word, "logprob": scores[word], "bytes": list(word.encode())}

    return {
        "content": [
            entry(word, scores) | {"top_logprobs": [entry(w, scores) for w in [*scores][:listed]]}
            for word, scores in steps
        ]
    }


def _text_logprobs(steps, listed):
    return {
        "tokens": [word for word, _ in steps],
        "token_logprobs": [scores[word] for word, scores in steps],
        "top_logprobs": [dict([*scores.items()][:listed]) for _, scores in steps],
    }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"data": [{"id": name} for name in self.server.mock.models]}
        self._reply(*((200, models) if self.path == "/v1/models" else (404, "Not Found")))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.mock.headers.append(self.headers)
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        self._reply(*(self.server.mock.handle(body) if self.path == route else (404, "Not Found")))

    def _reply(self, status, body, headers=None):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        with contextlib.suppress(ConnectionError):  # the client has timed out
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(mock):
    """Gives the address, without /v1."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.mock = mock
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
