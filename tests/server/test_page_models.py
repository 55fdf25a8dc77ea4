"""The chat page with several models: the picker, and two answers side by side."""

import pytest
from playwright.sync_api import expect

from tests.server.browser import RED, python_answer
from tests.server.running import CHAT, held, running_several, wait_for
from tests.support.pictures import user

PLAIN, SEEING = "plain", "seeing"
FAMILIES = {PLAIN: "llama", SEEING: "mllama"}
ASKED = {"max_tokens": 4, "seed": 1, "temperature": 1}
LONG = '{"type": "string", "pattern": "^[a-z]{900}$"}'
BROKEN = {"error": "it is damaged", "task": None, "input_modalities": None, "max_model_len": None}

pytestmark = pytest.mark.slow


class Served:
    """A server as the page sees it. A test may change the `cards`, and put a model's refusal in
    `refusals`."""

    def __init__(self, server, llms, page):
        self.server, self.llms, self.page = server, llms, page
        self.cards = server.client.get("/v1/models").json()["data"]
        self.refusals = {}
        self.asked = []
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": self.cards}))
        page.route(f"**{CHAT}", self._pass_on)

    def _pass_on(self, route):
        model = (route.request.post_data_json or {}).get("model")  # a body with images is unread
        self.asked.append(model)
        if model in self.refusals:
            return route.fulfill(status=503, json={"error": {"message": self.refusals[model]}})
        return route.continue_()

    def digest(self, model, *messages, **settings):
        return self.answer(model, *messages, **settings).digest

    def answer(self, model, *messages, **settings):
        return python_answer(self.llms(FAMILIES[model]), list(messages), **ASKED | settings)

    def said(self, model, *messages):
        return {"role": "assistant", "content": self.answer(model, *messages).text}

    def engine(self, model):
        self.server.answer("/tokenize", model=model, prompt="loads it")
        return self.server.service.models.named(model).ready.engine

    def wait_for(self, condition):
        """Routes are followed only during a call to the browser."""
        wait_for(lambda: self.page.evaluate("true") and condition())


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name, family in FAMILIES.items():
        (folder / name).symlink_to(tiny(family))
    with running_several([folder / name for name in FAMILIES]) as started:
        yield started


@pytest.fixture
def served(server, llms, chat):
    served = Served(server, llms, chat.page)
    chat.open(server)
    chat.configure(**ASKED)
    return served


def both_digests(chat):
    return [chat.digest(-2), chat.digest(-1)]


def regenerate(chat, place):
    chat.answers.nth(place).get_by_role("button", name="Regenerate").click()


def test_the_picker_lists_what_can_chat_and_a_chat_stays_with_its_model(served, chat):
    plain, seeing = served.cards
    markup = "<img src=x onerror=alert(1)>"
    served.cards = [
        plain | {"id": "org/vectors", "task": "embed"},
        plain | BROKEN | {"id": "other/seeing"},
        plain,
        seeing,
        plain | {"id": "org/third"},
        plain | {"id": markup, "parent": PLAIN},
    ]
    chat.reload()
    listed = ["plain", markup, "seeing", "third", "other/seeing (cannot load)"]
    expect(chat.model.locator("option")).to_have_text(listed)
    chat.say("One")
    assert chat.digest() == served.digest(PLAIN, user("One"))

    served.cards = [seeing, plain]
    chat.reload()
    expect(chat.model).to_have_value(PLAIN)
    served.cards = [seeing]
    chat.reload()
    expect(chat.page.get_by_role("status")).to_contain_text("no longer has plain")
    served.refusals[PLAIN] = "there is no such model"
    chat.send("Two")
    expect(chat.error).to_contain_text("no such model")
    assert served.asked == [PLAIN, PLAIN]

    chat.model.select_option(SEEING)
    chat.press("Send")
    history = [user("One"), served.said(PLAIN, user("One")), user("Two")]
    assert chat.digest() == served.digest(SEEING, *history)
    expect(chat.page.get_by_title("Answered by")).to_have_text(["plain", "seeing"])

    served.cards = [plain]
    chat.reload()
    expect(chat.model).to_have_value(SEEING)
    chat.press("New chat")
    expect(chat.page.locator("#model")).to_have_text("plain")
    served.cards = [plain | BROKEN]
    chat.reload()
    expect(chat.page.get_by_role("status")).to_have_text("It is damaged.")
    served.cards = [plain | {"task": "embed"}]
    chat.reload()
    expect(chat.page.get_by_role("status")).to_contain_text("no model that can chat")


def test_each_model_gets_its_own_history_through_edits_versions_and_a_reload(served, chat):
    one, two, three = map(user, ("One", "Two", "Three"))
    chat.say("One")
    shared = [one, served.said(PLAIN, one), two]
    chat.press("Compare")
    chat.send("Two")
    assert both_digests(chat) == [served.digest(model, *shared) for model in (PLAIN, SEEING)]
    expect(chat.answers.last).to_contain_text("saw 1 answer by another model")
    assert "another model" not in chat.answers.nth(1).inner_text()

    def third(model, question=three):
        return served.digest(model, *shared, served.said(model, *shared), question)

    chat.reload()
    chat.send("Three")
    assert both_digests(chat) == [third(PLAIN), third(SEEING)]
    chat.model.select_option(SEEING)
    chat.second_model.select_option(PLAIN)
    chat.box.press("ArrowUp")
    chat.send("Four")
    assert both_digests(chat) == [third(SEEING, user("Four")), third(PLAIN, user("Four"))]
    chat.press("Previous version")
    assert both_digests(chat) == [third(PLAIN), third(SEEING)]

    chat.press("Compare")
    regenerate(chat, -1)
    expect(chat.answers).to_have_count(4)
    assert chat.digest() == third(SEEING)
    chat.press("Previous version")
    assert both_digests(chat) == [third(PLAIN), third(SEEING)]


def test_regenerate_asks_one_side_and_twins_give_the_same_bits(served, chat):
    chat.press("Compare")
    chat.second_model.select_option(PLAIN)
    chat.send("One")
    pair = chat.page.get_by_role("group", name="Two answers")
    expect(pair).to_contain_text("Same bits on both sides")
    first = chat.digest()
    regenerate(chat, 0)
    expect(chat.answers.first).to_contain_text("Same bits as before")
    assert not pair.locator(".versions").count()

    chat.configure(seed=2)
    regenerate(chat, 1)
    other = served.answer(PLAIN, user("One"), seed=2)
    assert both_digests(chat) == [first, other.digest] and len(served.asked) == 4
    expect(pair.locator("> .facts")).to_have_text("2 / 2")
    chat.send("Two")
    said = [served.said(PLAIN, user("One")), {"role": "assistant", "content": other.text}]
    expected = [served.digest(PLAIN, user("One"), each, user("Two"), seed=2) for each in said]
    assert expected[0] != expected[1]
    assert both_digests(chat) == expected


def test_both_stream_at_once_and_stop_stops_both(served, chat):
    chat.press("Compare")
    chat.configure(schema=LONG, max_tokens=900)
    engines = [served.engine(model) for model in (PLAIN, SEEING)]
    with held(engines[0]) as first, held(engines[1]) as second:
        chat.send("Go on for long.")
        served.wait_for(lambda: all(engine.is_busy for engine in engines))
        for place, gate in enumerate((first, second)):
            gate.allow(6)
            expect(chat.answers.nth(place).locator("code")).to_contain_text('"')
        expect(chat.page.locator("[aria-busy=true]")).to_have_count(2)
        chat.press("Stop")
        served.wait_for(lambda: not any(engine.is_busy for engine in engines))
    chat.reload()
    expect(chat.answers).to_contain_text(["Stopped", "Stopped"])
    expect(chat.answers.locator("code")).to_have_count(2)


def test_a_model_that_waits_or_fails_harms_no_other(served, chat):
    one, two = user("One"), user("Two")
    served.cards[1]["loaded"] = False
    waiting = []

    def hold_back(route):
        is_held = route.request.post_data_json["model"] == SEEING
        waiting.append(route) if is_held else route.fallback()

    chat.page.route(f"**{CHAT}", hold_back)
    chat.press("Compare")
    chat.send("One")
    assert chat.digest(0) == served.digest(PLAIN, one)
    expect(chat.answers.last).to_contain_text("Waiting for the model to load")
    expect(chat.page.get_by_role("button", name="Regenerate")).to_be_hidden()
    served.wait_for(lambda: waiting)
    waiting[0].fulfill(status=503, json={"error": {"message": "it could not be loaded"}})
    expect(chat.answers.last).to_contain_text("It could not be loaded")
    expect(chat.error).to_be_hidden()
    chat.page.unroute(f"**{CHAT}", hold_back)

    served.refusals = {PLAIN: "too busy", SEEING: "no room"}
    chat.send("Two")
    expect(chat.error).to_contain_text("plain: Too busy. seeing: No room.")
    expect(chat.box).to_have_value("Two")
    del served.refusals[SEEING]
    chat.press("Send")
    history = [one, served.said(PLAIN, one), two]
    assert chat.digest() == served.digest(SEEING, *history)
    served.refusals.clear()
    regenerate(chat, -2)
    assert both_digests(chat) == [served.digest(model, *history) for model in (PLAIN, SEEING)]
    assert not chat.page.locator(".versions").count()


def test_a_model_that_reads_only_text_goes_on_without_earlier_images(served, chat):
    expect(chat.page.get_by_label("Attach images")).to_be_hidden()
    chat.press("Compare")
    chat.attach(RED)
    chat.send("One")
    assert chat.digest() == served.digest(SEEING, user(RED, "One"))
    expect(chat.answers.first).to_contain_text("reads only text")
    chat.send("Two")
    rest = [served.said(SEEING, user(RED, "One")), user("Two")]
    expected = [served.digest(PLAIN, user("One"), *rest)]
    assert both_digests(chat) == [*expected, served.digest(SEEING, user(RED, "One"), *rest)]
    expect(chat.answers.nth(2)).to_contain_text("did not see 1 image")


def test_comparing_works_by_keyboard_and_fits_a_phone(served, chat):
    keys = chat.page.keyboard
    chat.model.focus()
    for key in ("ArrowDown", "Tab", "Enter"):
        keys.press(key)
    expect(chat.page.get_by_role("button", name="Compare", pressed=True)).to_be_focused()
    keys.press("Shift+Tab")
    expect(chat.second_model).to_be_focused()
    expect(chat.second_model).to_have_accessible_description(
        "Each model sees its own earlier answers, and another's only where it gave none."
    )
    chat.send("One")
    both_digests(chat)
    answers = [chat.page.get_by_role("article", name=f"Model {n}") for n in ("seeing", "plain")]
    left, right = (answer.bounding_box() for answer in answers)
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    served.cards.append(served.cards[0] | {"id": "w" * 200})
    served.refusals["w" * 200] = "w" * 300
    chat.page.set_viewport_size({"width": 360, "height": 640})
    chat.reload()
    upper, lower = (answer.bounding_box() for answer in answers)
    assert upper["x"] == lower["x"] and upper["y"] + upper["height"] <= lower["y"]
    chat.second_model.select_option("w" * 200)
    chat.send("Two")
    chat.digest(-2)
    expect(chat.answers.last).to_contain_text("w" * 300)
    for _ in ("two models", "one"):
        assert chat.spills() == [0, 0, 0] and chat.small_controls() == []
        assert chat.model.bounding_box()["width"] >= 150
        chat.press("Compare")
