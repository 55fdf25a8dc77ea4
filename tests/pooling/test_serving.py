"""The routes for vectors and scores, and the clients that call them."""

import itertools

import openai
import pytest
import tiktoken
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from samebits.audit import probes
from tests.released.cases import command
from tests.server.running import CHAT, held, refusal, running, wait_for
from tests.support.readers import TEXTS, values

EMBED = "/v1/embeddings"


@pytest.fixture(scope="module")
def server(llms):
    with running(llms("bert-embed")) as started:
        yield started


@pytest.fixture(scope="module")
def ranker(llms):
    with running(llms("bert-score")) as started:
        yield started


@pytest.fixture
def openai_vocabulary(monkeypatch):
    """A small one in place of the download. As there, "!" is 0 and "#" is 2."""
    order = [*range(33, 127), *range(33), *range(127, 256)]
    ranks = {piece: id_ for id_, piece in enumerate([*(bytes([b]) for b in order), b"re", b"er"])}
    made = tiktoken.Encoding(
        "cl100k_base", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", made)
    return made


def vectors(answer):
    return [each["embedding"] for each in answer["data"]]


def test_the_openai_client_gets_the_bits_of_python(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    wanted = server.llm.embed(TEXTS, dimensions=9)
    answer = client.embeddings.create(model=server.model, input=TEXTS, dimensions=9)
    assert [each.embedding for each in answer.data] == values(wanted).tolist()
    assert [each.digest for each in answer.data] == [each.digest for each in wanted]
    assert answer.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in wanted)


def test_langchain_retrieves_on_its_defaults(server, openai_vocabulary):
    embeddings = OpenAIEmbeddings(model=server.model, base_url=f"{server.url}/v1", api_key="none")
    texts = [*TEXTS, *(f"text {number}" for number in range(300))]
    assert embeddings.embed_documents(texts) == values(server.llm.embed(texts)).tolist()
    store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
    assert [store.similarity_search(text, 1)[0].page_content for text in TEXTS] == TEXTS


def test_token_ids_are_the_models_or_openais_or_refused(server, openai_vocabulary, monkeypatch):
    def embedded(given):
        return vectors(server.answer(EMBED, input=given))

    own = server.answer("/tokenize", prompt=TEXTS[1])["tokens"]
    assert embedded(own) == embedded([own]) == embedded(TEXTS[1])
    framed_by_chance = "!a bee, é#"
    assert embedded(openai_vocabulary.encode(framed_by_chance)) == embedded(framed_by_chance)
    for ids in ([81, 68], [10**6], [-1]):  # the first spells "re", which is one token
        assert "neither OpenAI's" in refusal(server.post(EMBED, input=ids), 400)["message"]

    def unreachable(_):
        raise ConnectionError

    monkeypatch.setattr(tiktoken, "get_encoding", unreachable)
    assert "check_embedding_ctx_length" in refusal(server.post(EMBED, input=[9]), 400)["message"]


def test_reranking_scoring_and_classifying(ranker):
    scores = values(ranker.llm.score("Hi", TEXTS)).tolist()
    best = sorted(range(4), key=lambda row: -scores[row])
    for route in ("/v1/rerank", "/v2/rerank", "/rerank"):
        answer = ranker.answer(
            route, query="Hi", documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=3
        )
        found = [
            (r["index"], r["relevance_score"], r["document"]["text"]) for r in answer["results"]
        ]
        assert found == [(row, scores[row], TEXTS[row]) for row in best[:3]]
    assert ranker.answer("/v1/rerank", query="Hi", documents=[])["results"] == []
    for firsts in ("Hi", ["Hi"] * 4):
        assert [
            d["score"] for d in ranker.answer("/score", text_1=firsts, text_2=TEXTS)["data"]
        ] == scores
    (item,) = ranker.answer("/classify", input=[{"text": "Hi", "text_pair": TEXTS[1]}])["data"]
    assert item["probs"] == scores[1:2]
    assert (
        "text_1" in refusal(ranker.post("/score", text_1=["a", "b"], text_2=TEXTS), 400)["message"]
    )


def test_clients_share_no_cached_prefix(llms):
    def computed(user):
        before = causal.engine.counters.computed_tokens
        causal.answer(EMBED, input="a secret " * 11, user=user)
        return causal.engine.counters.computed_tokens - before

    with running(llms("qwen3-embed")) as causal:
        assert [computed(user) for user in ("a", "a", "b")] == [100, 4, 100]


def test_a_cut_is_reported(server):
    whole, cut = server.answer(EMBED, input=["a", "a" * 500], truncate_prompt_tokens=-1)["data"]
    assert (whole.get("warnings"), cut["truncated_tokens"]) == (None, 118)
    with running(server.llm, auto_truncate=True) as cutting:
        assert cutting.answer(EMBED, input=["a", "a" * 500])["data"] == [whole, cut]


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        (EMBED, {"input": ["a", "a" * 500]}, 400, "input[1]: the text has 502 tokens"),
        (EMBED, {"input": []}, 400, "must hold a text"),
        (EMBED, {"input": ["a", None]}, 400, "input[1]"),
        (EMBED, {"input": [1, "a"]}, 400, "input[0]"),
        (EMBED, {"input": ["a"] * 2049}, 413, "the limit is 2,048"),
        (EMBED, {"input": "a" * 4_000_001}, 413, "characters"),
        (EMBED, {"input": "a", "dimensions": 0}, 400, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        (EMBED, {"input": "a", "model": "other"}, 404, "no model 'other'"),
        ("/classify", {"input": "a"}, 400, "cannot classify"),
        (CHAT, {"messages": [{"role": "user", "content": "a"}]}, 400, EMBED),
    ],
)
def test_refusals(server, route, body, status, message):
    assert message in refusal(server.post(route, **body), status)["message"]
    server.wait_until_idle()


def test_no_change_to_a_valid_body_gives_a_server_error(server, ranker, openai_vocabulary):
    odd = [
        None,
        True,
        0,
        -1,
        2**64,
        0.5,
        "",
        "\ud800",
        "\0",
        [],
        [[]],
        [None],
        [2**70],
        [[0.5]],
        {},
    ]
    odd += [{"text": 1}, {"prompt_token_ids": "a"}, {"text": [1], "text_pair": {}}, [[1], "a"]]
    shared = dict.fromkeys(
        ["truncate_prompt_tokens", "prefix", "prompt_name", "cache_salt", "user"]
    )
    for each, route, body in [
        (server, EMBED, {"input": "a", "dimensions": 2}),
        (server, "/score", {"text_1": "a", "text_2": "b"}),
        (ranker, "/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 1}),
        (ranker, "/classify", {"input": "a"}),
    ]:
        for name, value in itertools.product(body | shared, [*odd, *([one] for one in odd)]):
            assert each.post(route, **body | {name: value}).status_code in (200, 400), (name, value)


def test_a_client_that_leaves_frees_its_work(server):
    with held(server.engine):
        with server.open_request(EMBED, input=TEXTS):
            wait_for(lambda: server.engine.is_busy)
        server.wait_until_idle()


def test_check_compares_a_servers_vectors(server, monkeypatch):
    monkeypatch.setattr(probes, "_PASSAGE", probes._PASSAGE[:300])  # here a byte is a token
    monkeypatch.setattr(probes, "_TEXTS", TEXTS)
    status, printed = command("check", "--url", server.url + EMBED)
    assert (status, "have the same values" in printed) == (0, True)
    model = server.engine.model
    readout = model.readout

    class Drifting:
        positions = readout.positions

        def __call__(self, texts):
            return readout(texts) + 1e-3 * len(texts)

    monkeypatch.setattr(model, "readout", Drifting())
    status, printed = command("check", "--url", server.url + EMBED)
    assert (status, "Numeric drift" in printed) == (1, True)
