"""The safe defaults, and what the operator can open up."""

import contextlib
import http.server
import threading

import pytest

from samebits import InvalidRequestError
from samebits.server.access import SiteCheck
from samebits.server.settings import ServerSettings
from tests.server.running import CHAT, TEXT, image, refusal, running, turn
from tests.support.pictures import data_url, encoded, shape

CIRCLE = encoded(shape("circle", "red"))
BODY = {"prompt": "a", "max_tokens": 1}


def ask(server, location):
    return server.post(CHAT, messages=[turn(image(location), "What?")], max_tokens=4)


def digest(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["digest"]


@contextlib.contextmanager
def picture_host():
    """Serves a picture on loopback. `/to/URL` redirects. Gives HOST:PORT and the paths asked."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
            self.send_response(302 if target else 404 if self.path == "/gone" else 200)
            self.send_header("Location", target)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(CIRCLE + bytes(50_000 if self.path == "/large" else 0))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{host.server_port}", asked
        finally:
            host.shutdown()


def test_by_default_no_form_of_image_part_reads_a_file_or_a_url(server, tmp_path):
    (tmp_path / "a.png").write_bytes(CIRCLE)
    with picture_host() as (host, asked):
        for where in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), f"HTTP://{host}/a"):
            parts = [image(where), {"type": "image_url", "image_url": where}]
            parts += [{"type": "image_pil", "image_pil": where}]
            parts += [{"type": "image", key: where} for key in ("image", "url", "path")]
            for part in parts:
                for path in (CHAT, "/tokenize"):
                    error = refusal(server.post(path, messages=[turn(part)]), 400)
                    assert error["code"] == "image_not_allowed"
    assert not asked


def test_an_allowed_folder_opens_nothing_beside_it(server, tmp_path):
    allowed, beside = tmp_path / "photos", tmp_path / "photos-private"
    for folder in (allowed, beside):
        folder.mkdir()
        (folder / "a b.png").write_bytes(CIRCLE)
    outside = [beside / "a b.png", beside / "absent.png", allowed / ".." / beside.name / "a b.png"]
    with contextlib.suppress(OSError):  # Windows lets few users make links
        (allowed / "link.png").symlink_to(beside / "a b.png")
        outside.append(allowed / "link.png")
    expected = digest(ask(server, data_url(CIRCLE)))
    with running(server.llm, allow_image_dir=[allowed]) as opened:
        assert digest(ask(opened, allowed / "a b.png")) == expected
        assert digest(ask(opened, (allowed / "a b.png").as_uri())) == expected
        for path in outside:
            assert refusal(ask(opened, path), 400)["code"] == "image_not_allowed"
        for path in (allowed, allowed / "absent.png", f"{allowed}/\0", allowed / ("a" * 999)):
            assert refusal(ask(opened, path), 400)["code"] == "invalid_image"


def test_an_allowed_host_cannot_redirect_to_another(server):
    expected = digest(ask(server, data_url(CIRCLE)))
    with (
        picture_host() as (host, _),
        picture_host() as (other, asked_of_other),
        running(server.llm, allow_image_host=[host], max_body_mb=0.04) as opened,
    ):
        assert digest(ask(opened, f"http://{host}/a")) == expected
        assert digest(ask(opened, f"http://{host}/to/http://{host}/a")) == expected
        for url in (f"{other}/a", f"{host}/to/http://{other}/a", f"{host}@{other}/a"):
            assert refusal(ask(opened, f"http://{url}"), 400)["code"] == "image_not_allowed"
        assert "404" in refusal(ask(opened, f"http://{host}/gone"), 400)["message"]
        assert "redirects" in refusal(ask(opened, f"http://{host}/loop"), 400)["message"]
        refusal(ask(opened, f"http://{host}/large"), 413)
        refusal(ask(opened, "http://[broken"), 400)
    assert not asked_of_other


def test_an_api_key_guards_all_but_the_page_and_health(server):
    with running(server.llm, api_key="sesame") as locked:
        client = locked.client
        spec = client.get("/openapi.json").json()["paths"]
        guarded = [(m, path) for path in spec for m in spec[path] if path != "/health"]
        assert len(guarded) == 16
        guarded += [("post", alias) for alias in ("/rerank", "/v2/rerank", "/v1/score")]
        for method, path in guarded:
            for given in (b"", b"Bearer sesam", b"Bearer sesame1", b"Basic sesame", b"Bearer \xe9"):
                response = client.request(method, path, headers={"Authorization": given})
                assert refusal(response, 401)["code"] == "invalid_api_key"
            refusal(client.request(method, path, headers={"x-api-key": "sesam"}), 401)
        assert client.post(TEXT, json=BODY, headers={"x-api-key": "sesame"}).is_success
        assert client.post(TEXT, json=BODY, headers={"Authorization": "Bearer sesame"}).is_success
        assert client.get("/").is_success and client.get("/health").is_success


def test_other_sites_are_kept_out(server):
    def post(**headers):
        return server.client.post(TEXT, json=BODY, headers=headers)

    assert server.url.startswith("http://127.0.0.1:")
    assert post(Origin=server.url).is_success and post(Host="localhost:1234").is_success
    for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
        response = post(Origin=origin)
        assert "--allow-origin" in refusal(response, 403)["message"]
        assert "access-control-allow-origin" not in response.headers
    for host in ("site.example", "localhost.site.example", "192.0.2.1", "[broken"):
        assert "--allow-host" in refusal(post(Host=host, Origin=f"http://{host}"), 403)["message"]


def test_allowed_sites_get_in_and_can_read_errors(server):
    site = {"Origin": "https://site.example", "Host": "Models.example:443"}
    allowed = {"allow_origin": ["https://site.example"], "allow_host": ["models.example"]}
    with running(server.llm, api_key="sesame", **allowed) as opened:
        asking = {"Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        responses = [
            opened.client.options(TEXT, headers=site | asking),
            opened.client.post(TEXT, json=BODY, headers=site),
            opened.client.post(TEXT, json=BODY, headers=site | {"Authorization": "Bearer sesame"}),
        ]
        refusal(opened.client.get("/health", headers={"Origin": "https://other.example"}), 403)
    assert [response.status_code for response in responses] == [200, 401, 200]
    assert {r.headers["access-control-allow-origin"] for r in responses} == {site["Origin"]}


def test_a_server_on_every_interface_answers_to_addresses_but_not_to_names():
    check = SiteCheck(None, ServerSettings(host="0.0.0.0"))
    assert check._knows("192.0.2.1") and not check._knows("site.example")


@pytest.mark.parametrize(
    "setting",
    [
        {"api_key": ""},
        {"allow_origin": ["site.example"]},
        {"allow_image_host": ["https://a.example"]},
    ],
)
def test_a_setting_that_would_not_do_what_it_seems_to_is_refused(setting):
    with pytest.raises(InvalidRequestError, match="--a"):
        ServerSettings(**setting)
