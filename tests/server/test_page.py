"""The chat page in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from samebits import SamplingParams
from tests.server.running import CHAT, PATIENCE, held, running, wait_for
from tests.support.hub import SMOLVLM
from tests.support.pictures import data_url, encoded, shape, user

RED, GREEN, BLUE = (
    encoded(shape(*look)) for look in [("circle", "red"), ("circle", "green"), ("square", "blue")]
)
# Chromium has no way to put a file on the clipboard or under the pointer, so the event is made.
GIVE_FILE = """async ([type, base64]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    data.items.add(new File([bytes], `${type}.png`, { type: "image/png" }));
    const options = { dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true };
    const event = new (type === "drop" ? DragEvent : ClipboardEvent)(type, options);
    document.activeElement.dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs chromium on PATH")
    quiet = "gpu quic background-networking component-update sync"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in quiet.split())]
        yield playwright.chromium.launch(executable_path=program, args=flags)


class Chat:
    """The page, as a user works it."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.answers = page.get_by_role("article", name="Model")
        self.thumbnails = page.locator("#thumbnails img")
        self.error = page.get_by_role("alert")

    def open(self, server):
        self.page.goto(server.url)
        self.page.locator("body.ready").wait_for()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def configure(self, **values):
        self.press("Settings")
        for name, value in values.items():
            self.page.locator(f"dialog [name={name}]").fill(str(value))
        self.press("Done")

    def attach(self, content, name="picture.png"):
        with self.page.expect_file_chooser() as chooser:
            self.press("Attach images")
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})
        self.page.get_by_role("button", name=f"Remove {name}").wait_for()

    def give(self, how, content):
        self.page.evaluate(GIVE_FILE, [how, data_url(content).partition(",")[2]])
        self.page.get_by_role("button", name=f"Remove {how}.png").wait_for()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def digest(self):
        """Of the last answer, once it is finished."""
        return self.answers.last.locator(".digest").get_attribute("title").split()[1].rstrip(".")


@pytest.fixture
def chat(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield Chat(page)
    assert not faults


def python_answer(llm, messages, **settings):
    (result,) = llm.chat(messages, SamplingParams(**settings), use_tqdm=False)
    return result.outputs[0]


def play_answer(chat, text, ends=True):
    """The next request gets this answer, as no tiny model would write it."""
    event = json.dumps({"choices": [{"delta": {"content": text}}]})
    stream = f"data: {event}\n\n" + "data: [DONE]\n\n" * ends
    chat.page.route(f"**{CHAT}", lambda route: route.fulfill(body=stream), times=1)
    chat.send("Go on.")
    chat.page.get_by_role("button", name="Regenerate").wait_for()
    return chat.answers.last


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

    chat.open(server)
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
    chat.attach(b"not a picture", "broken.png")
    chat.send("My careful words")
    expect(chat.error).to_contain_text("not a readable")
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
