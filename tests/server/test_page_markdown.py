"""How the chat page draws an answer's text."""

import pytest
from playwright.sync_api import expect

from tests.server.browser import play_answer

PLAIN = [
    *["2024.", "007.", "1)", "-", "*", "+ 3", "- 5", "> 5", "#", "# of items", "---", "***"],
    *["2*3*4", "2**3**4", "(a+b)*(c+d)*(e+f)", "长*宽*高", "π*r*r", "a~~b~~c", "f(*a, **b)"],
    *["__init__.py", "_private_", "*.py,*.txt", "**/*.py", "src/**/*.js", ".*a.*", "f[0]()"],
    *[r"\\host\share\_a", r"\(x\) and \d\.", "a &amp; b", "http://127.0.0.1/a%20b"],
    *["12\n===", "a \\\nb", "a|b\n-|-\n1|2|3"],
]

pytestmark = pytest.mark.slow


def test_plain_answers_keep_their_characters(server, chat):
    chat.open(server)
    render = """async (texts) => {
        const { showMarkdown } = await import("./page/markdown.js");
        return texts.map((text) => {
            const parent = document.createElement("div");
            showMarkdown(parent, text);
            return parent.textContent;
        });
    }"""
    assert chat.page.evaluate(render, PLAIN) == PLAIN


def test_a_lists_numbers_are_as_written_and_fit_a_phone(server, chat):
    chat.page.set_viewport_size({"width": 340, "height": 640})
    chat.open(server)
    answer = play_answer(chat, "007. Bond\n123456789.\n3. c\n\n+ 4")
    markers = answer.locator("li > span")
    expect(markers).to_have_text(["007.", "123456789.", "3.", "+"])
    spill = "nodes => nodes.map((node) => node.scrollWidth - node.clientWidth)"
    assert markers.evaluate_all(spill) == [0] * 4
    assert min(marker.bounding_box()["x"] for marker in markers.all()) > 0


def test_an_answer_and_its_thought_can_be_seen_raw(server, chat):
    chat.open(server)
    text, thought = "# A\n\n**b**  c\n", "*Hm.*"
    answer = play_answer(chat, text, {"choices": [{"delta": {"reasoning_content": thought}}]})
    chat.press("Raw text")
    assert answer.locator(".prose").all_text_contents() == [thought, text]
    chat.press("Raw text")
    expect(answer.locator("strong")).to_have_text("b")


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
        "a_b_c, 2 * 3 * 4, `**e**`": "<p>a_b_c, 2 * 3 * 4, <code>**e**</code></p>",
        "这是**重要**的 (**b:** c)": "这是<strong>重要</strong>的 (<strong>b:</strong> c)",
        "***a*** **b** **c": "<p><em><strong>a</strong></em> <strong>b</strong> **c</p>",
        "3. a\n   - b\n\n4. c": "<ol><li><span>3.</span><div><p>a</p><ul><li><span>•</span>"
        "<div><p>b</p></div></li></ul></div></li><li><span>4.</span><div><p>c</p></div></li></ol>",
        "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
        "a|b\n-|-:\n1|2": '<tbody><tr><td>1</td><td style="text-align: right;">2</td></tr>',
        "main.py, //a.b < c\n\n[1]: d": "<p>main.py, //a.b &lt; c</p><p>[1]: d</p>",
        "```py\n  return 1": '<code>  <span class="keyword">return</span> <span class="number">1',
        ">" * 5000 + "\na": "&gt;" * 4000,
    }
    chat.open(server)
    render = """async (text) => {
        const { showMarkdown } = await import("./page/markdown.js");
        const [whole, streamed] = [0, 1].map(() => document.createElement("div"));
        for (let end = 0; end < 60; end++) showMarkdown(streamed, text.slice(0, end), true);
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


def test_a_lists_number_stands_level_with_its_text(server, chat):
    chat.open(server)
    item = play_answer(chat, "1. One\n\n2. Two").get_by_role("listitem").first
    assert item.locator("> span").bounding_box()["y"] == item.locator("p").bounding_box()["y"]
