"""Which files and hosts a row may name. Every address here is on loopback, or is never used."""

import socket

import pytest

from samebits import InvalidRequestError
from samebits.chat.prompts import fetch
from samebits.jobs.inputs.image_files import ImageReader
from samebits.ray import Predictor
from tests.jobs.files import SAMPLED, records, run, write_rows
from tests.support import pictures


@pytest.fixture
def folders(tmp_path, monkeypatch):
    for name in ("data", "here", "private"):
        (tmp_path / name).mkdir()
        pictures.noise(20, 20).save(tmp_path / name / "p.png")
    (tmp_path / "data/link.png").symlink_to(tmp_path / "private/p.png")
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path


def codes(path):
    return [record["error"] and record["error"]["code"] for record in records(path)]


def test_rows_read_only_nearby_files_until_more_are_allowed(llms, folders, target, photo_site):
    private = folders / "private/p.png"
    far = ["../private/p.png", str(private), private.as_uri(), "link.png"]
    far += [f"{photo_site}/private/p.png"]
    rows = [{"prompt": "Hi", "image": name} for name in ["p.png", "../here/p.png", *far]]
    job = (llms("mllama"), write_rows(folders / "data/in.jsonl", rows), target)
    run(*job)
    assert codes(target) == [None, None, *["image_not_allowed"] * 5]
    assert not any(folders.name in r["error"]["message"] for r in records(target)[2:])
    allowed = {"allow_image_dir": private.parent, "allow_image_host": [photo_site[7:]]}
    run(*job, retry_errors=True, **allowed)
    assert codes(target) == [None] * 7


def test_a_predictor_keeps_to_the_same_places(tiny, folders):
    batch = {"prompt": ["Hi", "Hi"], "image": ["p.png", "../private/p.png"]}
    near, far = Predictor(tiny("mllama"), SAMPLED, device="cpu")(batch)["error"]
    assert (near, far.partition(":")[0]) == ("", "image_not_allowed")
    allowing = Predictor(tiny("mllama"), SAMPLED, device="cpu", allow_image_dir=["../private"])
    assert list(allowing(batch)["error"]) == ["", ""]


@pytest.mark.parametrize(
    ("addresses", "is_allowed"),
    [
        (["93.184.216.34"], True),
        (["93.184.216.34", "10.0.0.1"], False),
        (["192.168.1.1"], False),
        (["169.254.0.1"], False),
        (["100.64.0.1"], False),
        (["::1"], False),
        (["::ffff:127.0.0.1"], False),
    ],
)
def test_a_host_is_public_if_all_its_addresses_are(tmp_path, monkeypatch, addresses, is_allowed):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", [a]) for a in addresses])
    if is_allowed:
        assert ImageReader(tmp_path).policy.check_host("photos.example", 443) is None
    else:
        with pytest.raises(InvalidRequestError, match="--allow-image-host"):
            ImageReader(tmp_path).policy.check_host("photos.example", 443)


def test_a_public_host_needs_no_flag(folders, photo_site, monkeypatch):
    monkeypatch.setattr(fetch, "_is_public", lambda address: address == "127.0.0.1")
    fetched = ImageReader(folders).read(f"{photo_site}/data/p.png")
    assert fetched.content == (folders / "data/p.png").read_bytes()


def test_a_name_that_turns_private_after_its_check_is_refused(folders, photo_site, monkeypatch):
    monkeypatch.setattr(fetch, "_addresses", lambda _: ["93.184.216.34"])
    assert ImageReader(folders).read(f"{photo_site}/data/p.png").content.code == "image_not_allowed"


@pytest.mark.parametrize(
    "allowed", [{"allow_image_dir": [""]}, {"allow_image_host": ["http://photos.example/"]}]
)
def test_a_mistyped_permission_is_refused(target, allowed):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(allowed))} takes"):
        run("no such model", ["Hi"], target, **allowed)
