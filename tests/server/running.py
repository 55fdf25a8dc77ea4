"""A real server on a free loopback port, over an `LLM` that the test already has."""

import contextlib
import json
import socket
import threading
import time

import httpx

from samebits.server.http_server import HttpServer, bind
from samebits.server.lineup import line_up
from samebits.server.rota import Rota
from samebits.server.settings import ServerSettings
from samebits.settings import EngineSettings
from tests.support.seams import engine_of, variant_of

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PATIENCE = 120  # seconds; only a failing test waits this long


class Server:
    def __init__(self, llm, http, client):
        self.llm = llm
        self.engine = llm and engine_of(llm)
        self.variant = llm and variant_of(llm)
        self.http = http
        self.service = http.service
        self.url = http.url
        self.model = http.service.models.bases[0].name
        self.client = client

    def post(self, path, **body):
        """Unlike httpx's own encoding, this lets NaN and lone surrogates through."""
        return self.client.post(path, content=json.dumps(body))

    def answer(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def chunks(self, path, **body):
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return stream_chunks(response.text)

    def open_request(self, path, **body):
        """A bare socket that has sent a request. Closing it is a client that leaves."""
        content = json.dumps(body).encode()
        return self.open_socket(f"POST {path} HTTP/1.1", f"Content-Length: {len(content)}", content)

    def connect(self):
        address = httpx.URL(self.url)
        return socket.create_connection((address.host, address.port), PATIENCE)

    def open_socket(self, first_line, header, content=b""):
        connection = self.connect()
        head = f"{first_line}\r\nHost: localhost\r\n{header}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    @property
    def places_taken(self):
        return self.service.queue.used

    def wait_until_idle(self):
        wait_for(lambda: not self.places_taken and not self.engine.is_busy)
        wait_for(lambda: not self.service.memory.used and not self.service.bodies.used)
        pool = self.engine.scheduler.pool
        wait_for(lambda: pool.available == pool.size)


@contextlib.contextmanager
def running(llm, **settings):
    """`settings` are fields of `ServerSettings`. Gives a `Server`, with `url` and `model`."""
    settings = ServerSettings(**{"port": 0, "shutdown_seconds": 0} | settings)
    with _listening(Rota.of_one(variant_of(llm), settings.served_model_name), settings) as both:
        yield Server(llm, *both)


@contextlib.contextmanager
def running_several(places, engine=None, seed=None, **settings):
    """As `samebits serve A B C`. `engine` has fields of `EngineSettings`."""
    settings = ServerSettings(**{"port": 0, "shutdown_seconds": 0} | settings)
    engine = EngineSettings(**{"device": "cpu"} | (engine or {}))
    with (
        line_up(list(map(str, places)), engine, settings, seed) as rota,
        _listening(rota, settings) as both,
    ):
        yield Server(None, *both)


@contextlib.contextmanager
def _listening(rota, settings):
    with bind(settings) as port:
        http = HttpServer(rota, settings, port)
        thread = threading.Thread(target=http.serve_until_stopped, daemon=True)
        thread.start()
        try:
            wait_for(lambda: http.started or not thread.is_alive())
            with httpx.Client(base_url=http.url, timeout=PATIENCE, trust_env=False) as client:
                yield http, client
        finally:
            http.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


@contextlib.contextmanager
def held(engine):
    """The engine takes only the steps that it is allowed, so that tests need no timing."""
    gate = _Gate(engine)
    engine.step = gate.step
    try:
        yield gate
    finally:
        del engine.step


class _Gate:
    def __init__(self, engine):
        self._engine = engine
        self._step = engine.step
        self._allowed = engine.counters.steps

    def step(self):
        if self._engine.counters.steps < self._allowed:
            self._step()
        else:
            time.sleep(0.002)  # and the loop takes in arrivals and cancellations

    def allow(self, steps):
        self._allowed += steps
        wait_for(lambda: self._engine.counters.steps == self._allowed)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def stream_chunks(text):
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events]


def refusal(response, status):
    """The error of a response, which must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def turn(*parts):
    """A user message as OpenAI's clients send it. A part is text, or `image(url)`."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def image(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}
