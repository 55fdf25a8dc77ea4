import itertools
import shutil

import pytest

from samebits import LLM
from tests.chat.structured.helpers import insisting
from tests.server.browser import Chat
from tests.server.running import PATIENCE, running
from tests.support.seams import variant_of


@pytest.fixture(scope="module")
def server(llms):
    """With default settings, over a tiny Llama 3.2 Vision."""
    with running(llms("mllama")) as started:
        yield started


@pytest.fixture(scope="module")
def thinking_server(tmp_path_factory):
    """Its template shows earlier thinking."""
    from tests.chat.structured.thinkers import OPENS_ITSELF, make_thinker

    template = "{% for m in messages %}{{ m.reasoning_content }}{% endfor %}" + OPENS_ITSELF
    with (
        LLM(make_thinker(tmp_path_factory.mktemp("thinker")), device="cpu") as llm,
        running(llm, chat_template=template, served_model_name="org/thinker") as started,
    ):
        yield started


@pytest.fixture(autouse=True)
def no_heartbeats(monkeypatch):
    """A pause, as for compiling a kernel, must add no event to a stream."""
    monkeypatch.setattr("samebits.server.delivery.QUIET_SECONDS", PATIENCE)


@pytest.fixture
def script(server, monkeypatch):
    """`script(*texts)` has the model say them in turn, and gives the list of prompts it sees."""
    constrainer = variant_of(server.llm).constrainer
    real = constrainer.constrain

    def start(*texts):
        turns, prompts = itertools.cycle(texts), []

        def constrain(request, constraint):
            prompts.append(server.llm.detokenize(request.prompt.token_ids))
            return insisting(server.llm, real(request, constraint), next(turns))

        monkeypatch.setattr(constrainer, "constrain", constrain)
        return prompts

    return start


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs chromium on PATH")
    quiet = "gpu quic background-networking component-update sync"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in quiet.split())]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def new_tab(browser):
    """Opens tabs of one browser profile. No script in them may fail."""
    faults = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield lambda: Chat(context.new_page())
    assert not faults


@pytest.fixture
def chat(new_tab):
    return new_tab()
