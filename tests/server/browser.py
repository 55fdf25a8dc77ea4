"""The chat page, as a user works it in a real browser."""

import json

from samebits import SamplingParams
from tests.server.running import CHAT
from tests.support.pictures import data_url, encoded, shape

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
STORED_KEYS = """import("./page/storage.js").then(
    ({ transact, result }) => transact("readonly", (store) => result(store.getAllKeys()))
)"""
SPILLS = "nodes => nodes.map((node) => node.scrollWidth - node.clientWidth)"
SMALL = """nodes => nodes.filter((node) => node.checkVisibility())
    .filter((node) => Math.min(node.offsetWidth, node.offsetHeight) < 44)
    .map((node) => node.outerHTML)"""


class Chat:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.answers = page.get_by_role("article", name="Model")
        self.thumbnails = page.locator("#thumbnails .picture")
        self.error = page.get_by_role("alert")
        self.questions = page.get_by_role("article", name="You").locator("p")
        self.listed = page.locator("#chats .open")
        self.model = page.get_by_role("combobox", name="Model", exact=True)
        self.second_model = page.get_by_role("combobox", name="Second model")

    def open(self, server):
        self.page.goto(server.url)
        self.page.locator("body.ready").wait_for()

    def reload(self):
        self.page.reload()
        self.page.locator("body.ready").wait_for()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def configure(self, **values):
        self.press("Settings")
        for name, value in values.items():
            self.setting(name).fill(str(value))
        self.press("Done")

    def setting(self, name):
        return self.page.locator(f"dialog [name={name}]")

    def choose(self, content, name):
        with self.page.expect_file_chooser() as chooser:
            self.press("Attach images")
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})

    def attach(self, content, name="picture.png"):
        self.choose(content, name)
        self.page.get_by_role("button", name=f"Remove {name}").wait_for()

    def give(self, how, content):
        self.page.evaluate(GIVE_FILE, [how, data_url(content).partition(",")[2]])
        self.page.get_by_role("button", name=f"Remove {how}.png").wait_for()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def say(self, *texts):
        for text in texts:
            self.send(text)
            self.digest()

    def stored_kinds(self):
        return [key.partition(":")[0] for key in self.page.evaluate(STORED_KEYS)]

    def spills(self):
        """How much wider than their room the page, the conversation and the bar are."""
        return self.page.locator("html, main, header").evaluate_all(SPILLS)

    def small_controls(self):
        """Those that a finger would miss."""
        return self.page.locator("button, input, select, summary").evaluate_all(SMALL)

    def digest(self, place=-1):
        """Of the last answer, or another, once it is finished."""
        title = self.answers.nth(place).locator(".digest").get_attribute("title")
        return title.split()[1].rstrip(".")


def python_answer(llm, messages, options=None, **settings):
    (result,) = llm.chat(messages, SamplingParams(**settings), use_tqdm=False, **options or {})
    return result.outputs[0]


def play_answer(chat, text, *later_chunks, ends=True):
    """The next request gets this answer, as no tiny model would write it."""
    chunks = [{"choices": [{"delta": {"content": text}}]}, *later_chunks]
    stream = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    stream += "data: [DONE]\n\n" * ends
    chat.page.route(f"**{CHAT}", lambda route: route.fulfill(body=stream), times=1)
    chat.send("Go on.")
    chat.page.get_by_role("button", name="Regenerate").wait_for()
    return chat.answers.last
