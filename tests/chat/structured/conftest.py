import pytest

from samebits import LLM


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    from tests.chat.structured.thinkers import make_thinker

    with LLM(make_thinker(tmp_path_factory.mktemp("thinker")), device="cpu") as llm:
        yield llm


@pytest.fixture(scope="session")
def marker(tmp_path_factory):
    """It has the tokens of the formats that cannot do without their own."""
    from tests.chat.structured.thinkers import WITH_CONTROLS, make_thinker

    folder = make_thinker(tmp_path_factory.mktemp("marker"), WITH_CONTROLS.build())
    with LLM(folder, device="cpu") as llm:
        yield llm
