import json
import socket
import threading

import httpx
import pytest

from samebits.audit.client import api_root
from tests.audit.mocks import Canned, Crashing, Drifting, Garbling, IgnoringSeeds, Sound, serving
from tests.server.running import running
from tests.support.pictures import noise

ALL_SAME = dict.fromkeys(["batched", "cache-warm", "shuffled", "chunked"], "same")
BRIEF = ("--prompt", "Hi", "--prompt", "Name a fruit.", "--max-tokens", 8, "--concurrency", 4)


@pytest.fixture
def check_mock(check, monkeypatch):
    """Requests that the client has under way together share a batch, however slow the machine."""
    send = httpx.AsyncClient.send

    def run(mock, *arguments):
        async def announced(client, request, **options):
            if request.method == "POST":
                mock.expect()
            return await send(client, request, **options)

        monkeypatch.setattr(httpx.AsyncClient, "send", announced)
        with serving(mock) as url:
            return check("--url", url, *arguments)

    return run


@pytest.mark.parametrize(
    ("model", "flags", "prompts"),
    [("llama", [], 8), ("llama", ["--raw"], 8), ("llama4", ["--temperature", 1], 10)],
)
def test_our_server_passes(check, llms, model, flags, prompts):
    with running(llms(model)) as server:
        checked = check("--url", server.url, "--max-tokens", 12, *flags)
    assert (checked.status, checked.results) == (0, ALL_SAME)
    assert {row["gap"] for row in checked.table.values()} == {"0"}
    assert f"{prompts} prompts" in checked.out
    assert checked.table["chunked"]["how"] == "beside 4 long prompts"
    assert "Passed. All" in checked.out
    assert "Turn its prefix cache off" not in checked.out  # it honours the salt
    assert ("refused an image" in checked.out) == (model == "llama" and not flags)


def test_our_server_passes_on_a_file_with_images_and_needs_its_key(check, llms, tmp_path):
    noise(30, 20, 1).save(tmp_path / "a.jpg")
    rows = [{"prompt": "What?", "image": "a.jpg"}, {"prompt": "Hi", "system": "Be brief."}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with running(llms("llama4"), api_key="sesame") as server:
        flags = ("--url", server.url, "-i", tmp_path / "in.jsonl", "--max-tokens", 4)
        refused, checked = check(*flags), check(*flags, "--api-key", "sesame")
        misnamed = check("other", *flags, "--api-key", "sesame")
    assert refused.status == 2 and "--api-key" in refused.err
    assert (checked.status, checked.results) == (0, ALL_SAME)
    assert misnamed.status == 2 and "404" in misnamed.err and "other" in misnamed.err


@pytest.mark.parametrize("flags", [[], ["--raw"], ["--temperature", 1]])
def test_drift_under_load_is_diagnosed(check_mock, flags):
    checked = check_mock(Drifting(), *flags)
    assert checked.status == 1
    assert checked.results == dict.fromkeys(ALL_SAME, "drift") | {"cache-warm": "same"}
    assert 0 < float(checked.table["batched"]["gap"]) <= 2 * Drifting.size
    assert int(checked.table["batched"]["token"]) >= 1
    assert checked.out.rstrip().endswith("given alone: numeric drift.")


def test_drift_in_the_last_bits_fails_although_the_text_is_the_same(check_mock):
    checked = check_mock(Drifting(size=1e-7), *BRIEF)
    assert (checked.status, checked.results["batched"]) == (1, "drift")
    assert checked.table["batched"]["token"] == "none"
    assert "the text is the same, but a log-probability moved by" in checked.out


@pytest.mark.parametrize("flags", [[], ["--raw"], ["--temperature", 1]])
def test_garbling_every_row_but_the_first_is_diagnosed(check_mock, flags):
    checked = check_mock(Garbling(), *flags)
    assert checked.status == 1
    assert checked.results == dict.fromkeys(ALL_SAME, "gross") | {"cache-warm": "same"}
    assert checked.table["batched"]["token"] == "1"
    assert not checked.table["batched"]["same"].startswith("0/")
    assert checked.out.rstrip().endswith("given alone: gross differences.")


@pytest.mark.parametrize("how", [{"gives_logprobs": False}, {"refused": ["logprobs"]}])
@pytest.mark.parametrize(("kind", "result"), [(Sound, "same"), (Garbling, "differs")])
def test_a_lack_of_logprobs_is_stated(check_mock, how, kind, result):
    checked = check_mock(kind(**how), *BRIEF)
    assert checked.status == (result != "same")
    assert (checked.results["batched"], checked.table["batched"]["gap"]) == (result, "n/a")
    assert "The server gives no log-probabilities, so only text was compared" in checked.out
    assert ("the same text as" if kind is Sound else "from character") in checked.out


def test_errors_under_load_are_findings_and_cannot_steer_the_terminal(check_mock):
    checked = check_mock(Crashing(), *BRIEF)
    assert (checked.status, checked.results["batched"]) == (1, "errors")
    assert "answered 500: 'shape mismatch" in checked.out
    assert "\x1b" not in checked.out


def test_an_ignored_seed_is_told_from_drift(check_mock):
    checked = check_mock(IgnoringSeeds(), *BRIEF, "--temperature", 1)
    assert (checked.status, checked.results) == (1, dict.fromkeys(ALL_SAME, "sampling"))
    refusing = check_mock(Sound(refused=["seed"]), *BRIEF, "--temperature", 1)
    assert refusing.status == 2 and "refuses a seed" in refusing.err


def test_only_the_warm_run_may_use_the_cache_and_load_is_bounded(check_mock):
    mock = Sound()
    assert check_mock(mock, *BRIEF).results == ALL_SAME
    answered = [body for body in mock.requests if body["max_tokens"] == 8]
    salts = [body["cache_salt"] for body in answered if body.get("cache_prompt") is False]
    assert len(set(salts)) == len(answered) - 2
    assert mock.most_at_once == 4


def test_a_server_that_uses_its_cache_all_the_same_is_reported(check_mock):
    class Caching(Sound):
        def respond(self, body, row, rows):
            status, reply = super().respond(body, row, rows)
            return status, reply | {"usage": {"prompt_tokens_details": {"cached_tokens": 3}}}

    assert "Turn its prefix cache off" in check_mock(Caching(), *BRIEF).out


def test_a_strict_server_gets_only_fields_that_it_takes(check_mock):
    mock = Sound(refused=["max_tokens", "seed", "top_logprobs", "cache_salt", "cache_prompt"])
    checked = check_mock(mock, *BRIEF)
    assert (checked.status, checked.results) == (0, ALL_SAME)
    fields = {"model", "messages", "max_completion_tokens", "temperature", "logprobs"}
    assert set(mock.requests[-1]) == fields


def test_a_busy_server_is_asked_again(check_mock):
    class Busy(Sound):
        def respond(self, body, row, rows):
            if row and not self.turned_away:
                self.turned_away = True
                return 429, {"error": "busy"}, {"Retry-After": 0}
            return super().respond(body, row, rows)

    mock = Busy(turned_away=False)
    assert check_mock(mock, *BRIEF).status == 0
    assert mock.turned_away


def test_changing_fingerprints_are_pointed_out(check_mock):
    class Fleet(Drifting):
        def respond(self, body, row, rows):
            status, reply = super().respond(body, row, rows)
            return status, reply | {"system_fingerprint": f"fp{min(rows, 2)}"}

    assert "2 different system fingerprints" in check_mock(Fleet(), *BRIEF).out


@pytest.mark.parametrize(
    ("mock", "message"),
    [
        (Sound(models=["a", "b"]), "lists 2 models, 'a', 'b'. Name the model"),
        (Sound(models=[]), "lists 0 models"),
        (Canned(reply=(200, "<html>")), "did not answer in OpenAI's format"),
        (Canned(reply=(200, "[" * 100_000)), "did not answer in OpenAI's format"),
        (Canned(reply=(200, {"choices": []})), "did not answer in OpenAI's format"),
        (Canned(reply=(200, {"choices": [{"message": {}}]})), "nothing to compare"),
        (Canned(reply=(400, {"error": {"message": "no template"}})), "400: 'no template'"),
        (Canned(reply=(503, "loading", {"Retry-After": 0})), "503: 'loading'"),
    ],
)
def test_a_server_that_cannot_be_checked_is_neither_passed_nor_failed(check_mock, mock, message):
    checked = check_mock(mock, *BRIEF)
    assert (checked.status, checked.out) == (2, "")
    assert message in checked.err


def test_a_redirect_is_reported_and_not_followed(check_mock):
    elsewhere = Sound()
    with serving(elsewhere) as url:
        moved = Canned(reply=(307, "", {"Location": f"{url}/v1/chat/completions"}))
        checked = check_mock(moved, *BRIEF)
    assert checked.status == 2 and f"a redirect to '{url}" in checked.err
    assert not elsewhere.requests


def test_this_machine_is_reached_without_the_proxy(check_mock, monkeypatch):
    with serving(proxy := Sound()) as url:
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        assert check_mock(Sound(), *BRIEF).status == 0
    assert not proxy.headers


def test_a_silent_server_times_out(check_mock):
    class Silent(Sound):
        def respond(self, body, row, rows):
            self.released.wait()
            return 200, ""

    mock = Silent(released=threading.Event())
    try:
        checked = check_mock(mock, *BRIEF, "--timeout", 1)
    finally:
        mock.released.set()
    assert checked.status == 2 and "--timeout" in checked.err


def test_an_unreachable_server_is_named_without_its_secrets(check):
    with socket.socket() as unused:  # bound, so that nothing else can listen there
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        checked = check("--url", f"http://me:secret@{address}/v1?key=secret", "--timeout", 10)
    assert checked.status == 2 and f"http://{address}/v1 " in checked.err
    assert "secret" not in checked.err


def test_the_key_of_our_own_server_is_never_sent(check_mock, monkeypatch):
    monkeypatch.setenv("SAMEBITS_API_KEY", "ours")
    check_mock(without := Sound(), *BRIEF)
    monkeypatch.setenv("SAMEBITS_CHECK_API_KEY", "theirs\n")
    check_mock(keyed := Sound(models=["a", "b"]), "b", *BRIEF)
    assert {headers["Authorization"] for headers in without.headers} == {None}
    assert {headers["Authorization"] for headers in keyed.headers} == {"Bearer theirs"}
    assert {body["model"] for body in keyed.requests} == {"b"}


@pytest.mark.parametrize(
    ("given", "root"),
    [
        ("", "/v1"),
        ("/", "/v1"),
        ("/v1/", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/openai/v1/completions", "/openai/v1"),
        ("/api/v4?version=2", "/api/v4?version=2"),
    ],
)
def test_any_usual_form_of_the_address_will_do(given, root):
    assert str(api_root(f"http://localhost:8000{given}")) == f"http://localhost:8000{root}"
