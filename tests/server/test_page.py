"""The chat page in a real browser."""

import io

import pytest
from playwright.sync_api import expect

from samebits import LLM, SamplingParams
from tests.server.browser import BLUE, GREEN, RED, play_answer, python_answer
from tests.server.running import CHAT, held, running, wait_for
from tests.structured.helpers import make_it_say
from tests.structured.thinkers import OPENED, following, make_thinker
from tests.support.hub import SMOLVLM
from tests.support.pictures import shape, user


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
        expect(chat.answers.last.locator(".note")).to_contain_text("turn Thinking on")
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
            options = following(OPENED, enable_thinking=switch == "on")
            (result,) = llm.chat([user("Count")], SamplingParams(max_tokens=4, seed=1), **options)
            assert chat.digest() == result.outputs[0].digest
        expect(chat.answers).to_contain_text("Cut off at the token limit, while thinking")


def test_a_chat_keeps_its_adapter(server, chat):
    (base,) = server.client.get("/v1/models").json()["data"]
    cards = [base, {"id": "pirate", "parent": base["id"]}]
    chat.page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    choice = chat.page.get_by_label("Model or adapter")
    chat.open(server)
    choice.select_option("pirate")
    with chat.page.expect_request(f"**{CHAT}") as sent:
        play_answer(chat, "Arr")
    assert sent.value.post_data_json["model"] == "pirate"
    chat.press("New chat")
    choice.select_option(index=0)
    chat.listed.filter(has_text="Go on.").click()
    expect(choice).to_have_value("pirate")

    cards.pop()
    chat.reload()
    expect(choice).to_contain_text("pirate (not served)")
    chat.send("Still there?")
    expect(chat.error).to_contain_text("no model 'pirate'")
    choice.select_option(index=0)
    expect(choice).to_be_hidden()


def test_the_page_asks_for_the_api_key(llms, chat):
    with running(llms("llama"), api_key="sesame", served_model_name="org/tiny") as server:
        chat.open(server)
        chat.page.get_by_label("API key").fill("sesame")
        chat.page.get_by_label("Max tokens").fill("3")
        chat.page.keyboard.press("Enter")
        expect(chat.page.get_by_title("org/tiny")).to_have_text("tiny")
        expect(chat.page.get_by_label("Attach images")).to_be_hidden()
        chat.send("Hello")
        assert chat.digest() == python_answer(server.llm, [user("Hello")], max_tokens=3).digest


def test_no_text_becomes_live_html(server, chat):
    markup = '<img src=x onerror="alert(1)"><script>alert(1)</script><b>b</b>'
    chat.open(server)
    chat.configure(max_tokens=1)
    chat.send(markup)
    chat.digest()
    expect(chat.page.get_by_role("article", name="You")).to_have_text(markup)
    links = f'[a](javascript:alert(1)) ![b]({server.url}/x) [c]({server.url}/"onclick="alert(1))'
    links += " <javascript:alert(1)> [d](JaVa&#x53;cript:1) ![e](data:image/png;base64,AA) ![f]()"
    answer = play_answer(chat, f"# {markup}\n\n**{markup}** {links}\n\n```<b>\n{markup}\n```")
    assert answer.inner_text().count(markup) == 3
    assert chat.page.locator("#turns :is(img, script, b, [onclick], [onerror])").count() == 0
    addresses = answer.locator("a").evaluate_all("links => links.map((a) => a.href)")
    assert len(addresses) == 2 and all(one.startswith(server.url) for one in addresses)


def test_markdown(server, chat):
    cases = {
        "# A\nb **c** *d* ~~e~~": "<h2>A</h2><p>b <strong>c</strong> <em>d</em> <s>e</s></p>",
        "a_b_c, 2 * 3 * 4, \\*d\\*, `**e**`": "<p>a_b_c, 2 * 3 * 4, *d*, <code>**e**</code></p>",
        "***a*** **b** **c": "<p><em><strong>a</strong></em> <strong>b</strong> **c</p>",
        "3. a\n   - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
        "<li><p>c</p></li></ol>",
        "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
        "a|b\n-|-:\n1|2": '<tbody><tr><td>1</td><td style="text-align: right;">2</td></tr>',
        "main.py, //a.b &lt; c\n\n[1]: d": "<p>main.py, //a.b &lt; c</p><p>[1]: d</p>",
        "```py\n  return 1": '<code>  <span class="keyword">return</span> <span class="number">1',
        ">" * 5000: "&gt;" * 4000,
    }
    chat.open(server)
    render = """async (text) => {
        const { showMarkdown } = await import("./page/markdown.js");
        const [whole, streamed] = [0, 1].map(() => document.createElement("div"));
        for (let end = 0; end < 60; end++) showMarkdown(streamed, text.slice(0, end));
        for (const parent of [whole, streamed]) showMarkdown(parent, text);
        return [whole.innerHTML, streamed.innerHTML];
    }"""
    for text, html in cases.items():
        whole, streamed = chat.page.evaluate(render, text)
        assert html in whole and streamed == whole


def test_a_growing_answer_rebuilds_only_its_last_block(server, chat):
    chat.open(server)
    kept = """async () => {
        const { showMarkdown } = await import("./page/markdown.js");
        const [parent, text] = [document.createElement("div"), "# A\\n\\n```\\nb\\n```\\n\\nc"];
        showMarkdown(parent, text);
        const before = [...parent.children];
        showMarkdown(parent, `${text}d`);
        return before.map((node) => parent.contains(node));
    }"""
    assert chat.page.evaluate(kept) == [True, True, False]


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
    spill = "nodes => nodes.map((node) => node.scrollWidth - node.clientWidth)"
    assert chat.page.locator("html, main, header").evaluate_all(spill) == [0, 0, 0]
    assert all(url.startswith(server.url) for url in asked)


def test_every_control_on_a_phone_fits_a_finger(server, chat):
    small = """nodes => nodes.filter((node) => node.checkVisibility())
        .filter((node) => Math.min(node.offsetWidth, node.offsetHeight) < 44)
        .map((node) => node.outerHTML)"""
    chat.page.set_viewport_size({"width": 340, "height": 640})
    chat.open(server)
    play_answer(chat, "```\ncode\n```")
    chat.configure(max_tokens=1)
    chat.press("Regenerate")
    chat.digest()
    chat.attach(RED)
    for sheet in ("Chats", "Settings"):
        chat.press(sheet)
        assert chat.page.locator("button, input, select, summary").evaluate_all(small) == []
        chat.page.keyboard.press("Escape")
