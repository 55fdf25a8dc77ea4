import pytest

from samebits import LLM
from tests.server.running import running


@pytest.fixture(scope="module")
def server(llms):
    """With default settings, over a tiny Llama 3.2 Vision."""
    with running(llms("mllama")) as started:
        yield started


@pytest.fixture(scope="module")
def thinking_server(tmp_path_factory):
    """Its template shows earlier thinking. A request needs `follow_template`."""
    from tests.structured.thinkers import OPENS_ITSELF, make_thinker

    template = "{% for m in messages %}{{ m.reasoning_content }}{% endfor %}" + OPENS_ITSELF
    with (
        LLM(make_thinker(tmp_path_factory.mktemp("thinker")), device="cpu") as llm,
        running(llm, chat_template=template, served_model_name="org/thinker") as started,
    ):
        yield started
