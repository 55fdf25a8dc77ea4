"""The chat page loses nothing: not to another tab, a stop, a new chat or an upgrade."""

import base64
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server.browser import BLUE, RED, python_answer
from tests.server.running import held, wait_for
from tests.support.pictures import user

# Everything in the database of the page at commit 0ba0e63, after two turns, with a draft waiting
# and the second message being edited.
FIRST_PAGE = Path(__file__).with_name("first_page_database.json")
# The connection stays open, as in a tab that still shows that page.
STORE_AS_THE_FIRST_PAGE = """(values) => new Promise((resolve) => {
    const opening = indexedDB.open("samebits");
    opening.onupgradeneeded = () => opening.result.createObjectStore("chat");
    opening.onsuccess = () => {
        const transaction = (window.database = opening.result).transaction("chat", "readwrite");
        for (const key in values) transaction.objectStore("chat").put(values[key], key);
        transaction.oncomplete = () => resolve();
    };
})"""
LONG = '{"type": "string", "pattern": "^[a-z]{900}$"}'


def say(chat, *texts):
    for text in texts:
        chat.send(text)
        chat.digest()


@pytest.fixture
def chat(server, new_tab):
    """After one turn."""
    chat = new_tab()
    chat.open(server)
    chat.configure(max_tokens=4, seed=1)
    say(chat, "One")
    return chat


def test_a_second_tab_takes_nothing_from_the_first(server, chat, new_tab):
    other = new_tab()
    other.open(server)
    say(chat, "Two", "Three")
    chat.attach(RED)
    chat.box.fill("A draft")
    other.configure(seed=2)
    say(other, "Elsewhere")

    chat.reload()
    expect(chat.questions).to_have_text(["One", "Two", "Three"])
    expect(chat.box).to_have_value("A draft")
    expect(chat.thumbnails).to_have_count(1)
    expect(chat.setting("seed")).to_have_value("1")
    for tab in (chat, other):
        expect(tab.listed).to_have_text(["Elsewhere", "One"])


def test_tabs_on_one_chat_follow_each_other_and_a_clash_makes_a_copy(server, chat, new_tab):
    other = new_tab()
    other.open(server)
    other.listed.click()
    say(other, "Two")
    expect(chat.questions).to_have_text(["One", "Two"])
    chat.digest()

    with held(server.engine):
        chat.send("Here")
        expect(other.questions.last).to_have_text("Here")
        expect(other.box).to_have_value("")
        other.send("There")
        wait_for(lambda: server.places_taken == 2)
    digests = [chat.digest(), other.digest()]
    expect(chat.error).to_contain_text("goes on in a copy")
    for tab, digest, last in zip((chat, other), digests, ("Here", "There"), strict=True):
        tab.reload()
        expect(tab.listed).to_have_count(2)
        expect(tab.questions.last).to_have_text(last)
        assert tab.digest() == digest


def test_a_new_chat_keeps_the_old_one_and_its_answer_goes_on(server, chat):
    with held(server.engine):
        chat.send("Two")
        chat.attach(BLUE)
        chat.press("New chat")
        expect(chat.answers).to_have_count(0)
        chat.box.fill("Only a draft")
    chat.listed.filter(has_text="One").click()
    chat.digest()
    expect(chat.questions).to_have_text(["One", "Two"])
    expect(chat.thumbnails).to_have_count(1)

    chat.press("Delete One")
    chat.press("Keep it")
    chat.reload()
    assert chat.stored_kinds() == ["chat", "chat", "image"]
    chat.press("Delete One")
    chat.press("Delete")
    expect(chat.answers).to_have_count(0)
    chat.reload()
    expect(chat.listed).to_have_text(["Only a draft"])
    assert chat.stored_kinds() == ["chat"]


def test_what_the_database_had_no_time_for_survives_a_reload(chat):
    stall = """import("./page/storage.js").then(({ write, result }) => {
        write(async (store) => { for (;;) await result(store.count()); });
    })"""
    chat.page.evaluate(stall)
    say(chat, "Two")
    chat.box.fill("Three")
    chat.reload()
    expect(chat.questions).to_have_text(["One", "Two"])
    expect(chat.box).to_have_value("Three")
    expect(chat.listed).to_have_text(["One"])


def test_a_stop_before_the_first_token_changes_nothing(server, chat):
    say(chat, "Two")
    before = chat.digest()
    with held(server.engine):
        for stop in (lambda: chat.press("Stop"), chat.reload):
            chat.press("Regenerate")
            wait_for(lambda: server.engine.is_busy)
            stop()
            assert chat.digest() == before
            server.wait_until_idle()

        chat.page.get_by_role("button", name="Edit").first.click()
        chat.send("Another")
        chat.press("Stop")
        expect(chat.box).to_have_value("Another")
    chat.reload()
    expect(chat.box).to_have_value("Another")
    expect(chat.questions).to_have_text(["One", "Two"])
    assert chat.digest() == before and not chat.page.locator(".versions").count()


def test_a_later_stop_or_an_edit_leaves_the_earlier_version(server, chat):
    say(chat, "Two")
    before = chat.digest()
    chat.configure(schema=LONG, max_tokens=900)
    with held(server.engine) as gate:
        chat.press("Regenerate")
        wait_for(lambda: server.engine.is_busy)
        gate.allow(6)
        expect(chat.answers.last.locator("code")).to_contain_text('"')
        chat.press("Stop")
        server.wait_until_idle()
    expect(chat.answers.last).to_contain_text("2 / 2")
    chat.configure(schema="", max_tokens=4)
    chat.page.get_by_role("button", name="Edit").first.click()
    say(chat, "Another")

    chat.reload()
    expect(chat.questions).to_have_text(["Another"])
    chat.press("Previous version")
    expect(chat.questions).to_have_text(["One", "Two"])
    chat.press("Previous version")
    assert chat.digest() == before


def test_the_first_pages_chat_opens_whole(server, new_tab):
    stored = json.loads(FIRST_PAGE.read_text())
    old, chat = new_tab(), new_tab()
    old.page.goto(f"{server.url}/page/icon.svg")
    old.page.evaluate(STORE_AS_THE_FIRST_PAGE, stored)
    chat.open(server)
    chat.reload()
    assert chat.stored_kinds() == ["chat", "image", "image"]
    assert chat.digest() == stored["turns"][-1]["digest"]
    expect(chat.answers.last).to_contain_text("seed 7")
    expect(chat.questions).to_have_text(["What is this?", "And why?"])
    expect(chat.page.locator("#turns img")).to_have_js_property("naturalWidth", 16)
    for name, value in stored["settings"].items():
        expect(chat.setting(name)).to_have_value(value)
    expect(chat.box).to_have_value("And why not?")
    chat.press("Cancel")
    chat.press("Send")

    def message(text, images=(), role="user", **_):
        files = [base64.b64decode(image["url"].partition(",")[2]) for image in images]
        return user(*files, text) if role == "user" else {"role": role, "content": text}

    turns = [*stored["turns"], stored["editing"]["displaced"]]
    messages = [message("Be brief.", role="system"), *(message(**turn) for turn in turns)]
    expected = python_answer(server.llm, messages, temperature=0.9, seed=7, max_tokens=6)
    assert chat.digest() == expected.digest

    old.page.evaluate(STORE_AS_THE_FIRST_PAGE, {"draft-text": "Typed in the old tab"})
    chat.reload()
    expect(chat.listed).to_have_text(["Typed in the old tab", "What is this?"])
