"""The chat page in a real browser."""

import io
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from samebits import LLM, LoRARequest, SamplingParams
from tests.chat.structured.helpers import make_it_say
from tests.chat.structured.thinkers import OPENED, make_thinker
from tests.server.browser import BLUE, GREEN, RED, Chat, play_answer, python_answer
from tests.server.running import CHAT, held, running, wait_for
from tests.support.adapters import make_adapter
from tests.support.hub import SMOLVLM
from tests.support.pictures import encoded, shape, user

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "settings"),
    [("mllama", {}), (SMOLVLM, {"mm_processor_kwargs": {"do_image_splitting": False}})],
    ids=["mllama", "smolvlm"],
)
def test_three_turns_with_images_added_and_removed(llms, chat, model, settings):
    cold, messages = llms(model, enable_prefix_caching=False, **settings), []

    def check(*parts):
        chat.send(parts[-1])
        messages.append(user(*parts))
        expected = python_answer(cold, messages, temperature=0, max_tokens=12)
        assert chat.digest() == expected.digest
        assert len(messages) == 1 or "cached" in chat.answers.last.inner_text()
        messages.append({"role": "assistant", "content": expected.text})

    with running(llms(model, **settings)) as server:
        chat.open(server)
        chat.configure(temperature=0, max_tokens=12)
        chat.attach(RED)
        check(RED, "What is in this picture?")
        chat.give("paste", GREEN)
        chat.press("Remove paste.png")
        check("What colour was it?")
        chat.give("drop", BLUE)
        check(BLUE, "What colour is this one?")
    expect(chat.answers).to_have_count(3)


def test_the_conversation_settings_and_draft_survive_a_reload(server, chat):
    settings = {"temperature": 0.9, "seed": 3, "top_p": 0.8, "top_k": 30, "max_tokens": 8}
    messages = [{"role": "system", "content": "Be brief."}, user(RED, "One")]
    first = python_answer(server.llm, messages, **settings)
    chat.open(server)
    chat.configure(system="Be brief.", **settings)
    chat.attach(RED)
    chat.send("One")
    assert chat.digest() == first.digest
    chat.attach(BLUE)
    chat.box.fill("Two")

    chat.reload()
    assert chat.digest() == first.digest
    chat.press("Send")
    messages += [{"role": "assistant", "content": first.text}, user(BLUE, "Two")]
    assert chat.digest() == python_answer(server.llm, messages, **settings).digest
    chat.press("New chat")
    chat.open(server)
    expect(chat.answers).to_have_count(0)


def test_regenerate_and_edit(server, chat):
    chat.open(server)
    chat.configure(max_tokens=8, temperature=1, seed=1)
    chat.send("One")
    first = chat.digest()
    chat.press("Regenerate")
    expect(chat.answers).to_contain_text("Same bits as before")
    chat.configure(seed=2)
    chat.press("Regenerate")
    assert chat.digest() != first and "Same bits" not in chat.answers.inner_text()

    chat.send("Two")
    chat.digest()
    chat.box.press("ArrowUp")
    expect(chat.box).to_have_value("Two")
    chat.box.press("Escape")
    chat.box.fill("A draft")
    chat.page.get_by_role("button", name="Edit").first.click()
    chat.send("Another")
    expected = python_answer(server.llm, [user("Another")], max_tokens=8, temperature=1, seed=2)
    assert chat.digest() == expected.digest and chat.answers.count() == 1
    expect(chat.box).to_have_value("A draft")


@pytest.mark.parametrize("how", ["button", "key", "reload"])
def test_stopping_frees_the_work_and_keeps_the_message(server, chat, how):
    """Case 40."""
    chat.open(server)
    chat.configure(schema='{"type": "string", "pattern": "^[a-z]{900}$"}', temperature=0)
    with held(server.engine) as gate:
        chat.send("Go on for long.")
        wait_for(lambda: server.engine.is_busy)
        gate.allow(12)
        expect(chat.answers.locator("code")).to_contain_text('"')
        stops = {"button": lambda: chat.press("Stop"), "key": lambda: chat.box.press("Escape")}
        stops.get(how, chat.page.reload)()
        server.wait_until_idle()
    expect(chat.answers).to_contain_text("Stopped")
    expect(chat.page.get_by_role("article", name="You")).to_have_text("Go on for long.")
    chat.configure(schema='{"enum": ["yes"]}')
    chat.send("Again")
    expect(chat.answers.last.locator("code")).to_have_text('"yes"')


def test_an_error_keeps_the_draft(server, chat):
    chat.open(server)
    chat.page.route("**/tokenize", lambda route: route.abort())  # so it is refused only later
    chat.attach(b"not a picture", "broken.png")
    chat.send("My careful words")
    expect(chat.error).to_contain_text("broken.png is not a readable")
    expect(chat.box).to_have_value("My careful words")
    assert (chat.thumbnails.count(), chat.answers.count()) == (1, 0)

    chat.press("Remove broken.png")
    chat.page.route(f"**{CHAT}", lambda route: route.abort(), times=1)
    chat.press("Send")
    expect(chat.error).to_contain_text("cannot be reached")
    expect(chat.box).to_have_value("My careful words")

    answer = play_answer(chat, "Half an", ends=False)
    expect(answer).to_contain_text("Half an")
    expect(answer).to_contain_text("connection broke")
    expect(chat.error).to_be_hidden()


def test_a_file_is_judged_on_attaching_and_sent_as_it_is(server, chat):
    chat.open(server)
    chat.configure(temperature=0, max_tokens=4)
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'
    for name, content in {"fake.png": b"text", "half.png": RED[:200], "a.svg": drawing}.items():
        chat.choose(content, name)
        expect(chat.error).to_contain_text(f"{name} was not attached")
        assert "messages[" not in chat.error.inner_text()
        expect(chat.thumbnails).to_have_count(0)

    tiff, large = io.BytesIO(), io.BytesIO()
    shape("circle", "red").save(tiff, "TIFF")
    shape("square", "blue").resize((1600, 1200)).save(large, "JPEG")
    chat.attach(tiff.getvalue(), "scan.tiff")
    expect(chat.error).to_be_hidden()
    chat.attach(large.getvalue(), "large.jpg")
    chat.send('{"url":"')
    asked = user(tiff.getvalue(), large.getvalue(), '{"url":"')
    assert chat.digest() == python_answer(server.llm, [asked], temperature=0, max_tokens=4).digest
    expect(chat.page.locator("#turns .unshown")).to_have_text("scan.tiff")
    expect(chat.page.locator("#turns img")).to_have_js_property("naturalWidth", 400)


def test_a_schema_without_effect_gets_a_hint_and_a_wrong_one_leads_to_settings(server, chat):
    hints = {
        '{"title": "string"}': "allows any JSON",
        '{"name": "a", "schema": {"type": "object"}}': "allows any JSON",
        '{"type": "object", "properties": {"a": {"items": {"typ": "string"}}}}': 'effect: "typ"',
        '{"colour": "string"}': "allows any JSON",
    }
    chat.open(server)
    chat.press("Settings")
    hint = chat.page.get_by_role("status")
    for schema, words in hints.items():
        chat.setting("schema").fill('{"$id": "a", "title": "A", "properties": {"b": {}}}')
        expect(hint).to_be_hidden()
        chat.setting("schema").fill(schema)
        expect(hint).to_contain_text(words)
    chat.setting("max_tokens").fill("2")
    chat.press("Done")
    chat.send("One")
    expect(chat.answers).to_contain_text("allows any JSON")

    chat.configure(schema='{"type": "colour"}')
    chat.send("Two")
    expect(chat.error).to_contain_text("The JSON schema: type at #")
    chat.press("Open Settings")
    expect(chat.setting("schema")).to_be_focused()


def test_a_double_click_presses_one_button_and_focus_outlives_stop(server, chat):
    chat.open(server)
    chat.configure(max_tokens=3, temperature=0)
    chat.box.fill("One")
    with held(server.engine):
        chat.page.get_by_role("button", name="Send").dblclick()
        wait_for(lambda: server.engine.is_busy)
        chat.page.get_by_role("button", name="Stop").focus()
    chat.digest()
    expect(chat.box).to_be_focused()

    with held(server.engine):
        chat.send("Two")
        chat.box.fill("Three")
        chat.page.get_by_role("button", name="Stop").dblclick(delay=50)
        expect(chat.answers.last).to_contain_text("Stopped")
    expect(chat.box).to_have_value("Three")


def test_the_speed_is_the_servers(server, chat):
    chat.open(server)
    usage = {"completion_tokens": 3, "prompt_tokens": 1, "prompt_tokens_details": {}}
    choices = [{"delta": {}, "finish_reason": "stop", "digest": "0" * 64}]
    ending = {"choices": choices, "usage": usage, "timing": {"tokens_per_second": 12.34}}
    expect(play_answer(chat, "Hi", ending)).to_contain_text("12.3 tokens/s")
    ending["timing"]["tokens_per_second"] = None
    assert "tokens/s" not in play_answer(chat, "Hi", ending).inner_text()


def test_thinking_is_folded_streamed_kept_sent_back_and_switched(chat, tmp_path, monkeypatch):
    llm = LLM(make_thinker(tmp_path), device="cpu", speculative_tokens=0)
    with llm, running(llm, chat_template=OPENED) as server:
        make_it_say(monkeypatch, llm, "One, two, buckle my shoe.</think>\n\nThree.", always=True)
        thoughts = chat.answers.first.locator(".thinking .prose")
        chat.open(server)
        with held(server.engine) as gate:
            chat.send("Count")
            wait_for(lambda: server.engine.is_busy)
            gate.allow(5)
            expect(thoughts).to_contain_text("One")
            expect(thoughts).to_be_hidden()
            chat.page.get_by_text("Thinking…").click()
        chat.digest()
        expect(thoughts).to_be_visible()
        expect(chat.answers.locator("summary")).to_be_focused()

        chat.reload()
        expect(thoughts).to_have_text("One, two, buckle my shoe.")
        expect(chat.answers.locator("> .prose")).to_have_text("Three.")
        monkeypatch.undo()
        chat.configure(schema='{"enum": ["Three."]}', max_tokens=1)
        with chat.page.expect_request(f"**{CHAT}") as sent:
            chat.send("Again")
        chat.digest()
        assert sent.value.post_data_json["messages"][1]["reasoning_content"].endswith("shoe.")

        chat.press("New chat")
        chat.configure(schema="", max_tokens=4, seed=1)
        chat.send("Count")
        for switch in ("off", "on"):
            chat.digest()
            chat.press("Settings")
            chat.setting("thinking").select_option(switch)
            chat.press("Done")
            chat.press("Regenerate")
            variables = {"enable_thinking": switch == "on"}
            options = {"chat_template": OPENED, "chat_template_kwargs": variables}
            (result,) = llm.chat([user("Count")], SamplingParams(max_tokens=4, seed=1), **options)
            assert chat.digest() == result.outputs[0].digest
        expect(chat.answers).to_contain_text("Cut off at the token limit, while thinking")


def test_a_chat_keeps_its_adapter_and_an_answer_its_model(llms, tiny, chat, tmp_path):
    llm, place = llms("llama"), make_adapter(tiny("llama"), tmp_path)
    choice, asked = chat.model, {"max_tokens": 4, "seed": 1}
    with running(llm, served_model_name="plain", lora_modules=[f"pirate={place}"]) as server:
        chat.open(server)
        chat.configure(**asked)
        expect(choice.locator("optgroup[label='Adapters of plain']")).to_have_text("pirate")
        choice.select_option("pirate")
        chat.send("Ahoy")
        options = {"lora_request": LoRARequest("pirate", 1, place)}
        assert chat.digest() == python_answer(llm, [user("Ahoy")], options, **asked).digest
        chat.press("New chat")
        choice.select_option(label="plain")
        chat.send("Hello")
        assert chat.digest() == python_answer(llm, [user("Hello")], **asked).digest
        chat.listed.filter(has_text="Ahoy").click()
        expect(choice).to_have_value("pirate")

    with running(llms("mllama"), served_model_name="seeing", port=urlsplit(server.url).port):
        chat.send("Still there?")
        expect(chat.error).to_contain_text("no model 'pirate'")
        expect(choice).to_contain_text("pirate (not served)")
        choice.select_option(label="seeing")
        chat.press("Send")
        chat.digest()
        expect(chat.page.locator("#model")).to_have_text("seeing")
        expect(chat.page.get_by_label("Attach images")).to_be_visible()
        chat.reload()
        authors = chat.page.get_by_title("Answered by")
        expect(authors).to_have_text(["pirate", "seeing"])


def test_the_date_is_the_users_and_with_the_seed_repeats_an_answer(llms, browser):
    dated = {"chat_template": "{{ strftime_now('%d %B %Y') }}{{ messages[-1].content }}"}
    with (
        running(llms("llama"), **dated) as server,
        browser.new_context(timezone_id="Pacific/Auckland") as context,
    ):
        context.clock.set_fixed_time("2031-03-04T20:00:00Z")
        chat = Chat(context.new_page())
        chat.open(server)
        chat.configure(max_tokens=4, temperature=1)
        chat.say("Today?")
        seed = int(re.search(r"seed (\d+)", chat.answers.inner_text())[1])
        expect(chat.answers).to_contain_text("date 2031-03-05")
        messages, asked = [{"role": "user", "content": "Today?"}], {"seed": seed, "max_tokens": 4}
        options = dated | {"date": "2031-03-05"}
        first = python_answer(server.llm, messages, options, temperature=1, **asked).digest
        assert chat.digest() == first

        context.clock.set_fixed_time("2032-01-01T00:00:00Z")
        chat.configure(seed=seed)
        chat.press("Regenerate")
        assert chat.digest() != first
        chat.configure(date="2031-03-05")
        chat.press("Regenerate")
        assert chat.digest() == first


def test_a_link_gives_the_key_and_a_browser_has_a_cache_of_its_own(llms, browser, chat):
    with running(llms("llama"), api_key="se-same_1") as server, browser.new_context() as context:
        for each in (chat, Chat(context.new_page())):
            each.page.goto(f"{server.url}/#key=se-same_1")
            expect(each.page.locator("#model")).not_to_be_empty()
            assert "key" not in each.page.url
            each.configure(max_tokens=4, seed=1)
            each.say("A long question, " * 8)
            each.reload()
            each.say("And a short one")
            assert ["cached" in text for text in each.answers.all_inner_texts()] == [False, True]


def test_an_image_opens_at_full_size(server, chat):
    chat.open(server)
    chat.configure(max_tokens=1)
    chat.attach(encoded(shape("square", "blue").resize((1600, 1200))), "large.png")
    viewed = chat.page.locator("#viewer img")
    for place in ("#thumbnails", "#turns"):
        chat.page.locator(f"{place} img").click(position={"x": 9, "y": 60})
        expect(viewed).to_have_js_property("naturalWidth", 1600)
        assert viewed.bounding_box()["height"] == chat.page.viewport_size["height"]
        viewed.click()
        assert viewed.bounding_box()["width"] == 1600
        chat.press("Close the image")
        chat.say("What?")
        chat.reload()


@pytest.mark.parametrize(("sheet", "width"), [("Chats", 390), ("Settings", 700)])
def test_a_tap_that_closes_a_sheet_presses_nothing_under_it(server, browser, sheet, width):
    phone = {"viewport": {"width": width, "height": 700}, "has_touch": True, "is_mobile": True}
    with browser.new_context(**phone) as context:
        chat = Chat(context.new_page())
        chat.open(server)
        chat.box.fill("Not yet")
        under = chat.page.locator("#send" if sheet == "Chats" else "#attach")
        under.evaluate("(button) => { button.onclick = () => (window.wasPressed = true); }")
        box = under.bounding_box()
        chat.page.get_by_role("button", name=sheet, exact=True).tap()
        expect(chat.page.get_by_role("dialog", name=sheet)).to_be_visible()
        chat.page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(chat.page.get_by_role("dialog", name=sheet)).to_be_hidden()
        assert not chat.page.evaluate("window.wasPressed")
        expect(chat.box).to_have_value("Not yet")


def test_the_page_asks_for_the_api_key(llms, chat):
    with running(llms("llama"), api_key="sesame", served_model_name="org/tiny") as server:
        chat.open(server)
        chat.page.get_by_label("API key").fill("sesame")
        chat.page.get_by_label("Max tokens").fill("3")
        chat.page.keyboard.press("Enter")
        expect(chat.page.get_by_title("org/tiny")).to_have_text("tiny")
        for control in ("Attach images", "Compare"):
            expect(chat.page.get_by_label(control)).to_be_hidden()
        expect(chat.model).to_be_hidden()
        chat.send("Hello")
        assert chat.digest() == python_answer(server.llm, [user("Hello")], max_tokens=3).digest


def test_the_pages_files_carry_their_type_and_policy(server):
    kinds = {"/": "text/html", "/page/turns.css": "text/css", "/page/icon.svg": "image/svg+xml"}
    kinds["/page/vendor/markdown-it.umd.min.js"] = "text/javascript"
    for path, kind in kinds.items():
        headers = server.client.get(path).headers
        assert headers["content-type"].startswith(kind)
        assert "default-src 'self'" in headers["content-security-policy"]
        assert headers["x-content-type-options"] == "nosniff"
    assert server.client.head("/").status_code == 200


def test_nothing_overflows_a_phone_or_comes_from_elsewhere(server, chat):
    asked = []
    chat.page.on("request", lambda request: asked.append(request.url))
    chat.page.set_viewport_size({"width": 340, "height": 640})
    chat.open(server)
    wide = "w" * 300
    play_answer(chat, f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|b|\n|-|-|\n|1|2|")
    assert chat.spills() == [0, 0, 0]
    assert all(url.startswith(server.url) for url in asked)


def test_every_control_on_a_phone_fits_a_finger(server, chat):
    chat.page.set_viewport_size({"width": 340, "height": 640})
    chat.open(server)
    play_answer(chat, "```\ncode\n```")
    chat.configure(max_tokens=1)
    chat.press("Regenerate")
    chat.digest()
    chat.attach(RED)
    for sheet in ("Chats", "Settings"):
        chat.press(sheet)
        assert chat.small_controls() == []
        chat.page.keyboard.press("Escape")
