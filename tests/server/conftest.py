import pytest

from tests.server.running import running


@pytest.fixture(scope="module")
def server(llms):
    """With default settings, over a tiny Llama 3.2 Vision."""
    with running(llms("mllama")) as started:
        yield started
