"""A conversation through the model's chat template, as marked text."""

import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from samebits.chat.messages import Message, Thought
from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.templates.jinja import render
from samebits.chat.templates.turns import arrangements
from samebits.errors import InvalidRequestError
from samebits.families import EFFORTS, THINKING_MARKS
from samebits.families.family import ThinkingMarks
from samebits.util.validation import brief, check_fields, check_names, check_text, field_error

Mark = Callable[[str], str]

_CUT_HERE = "CONTINUE\ufdd2HERE "  # its trailing space shows whether the template trims
_PROBES = ("user", "system user", "user assistant user", "user assistant tool", "user tool user")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
REASONING_KEYS = ("reasoning_content", "reasoning")  # templates and clients each know one
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_DATE_STRINGS = ("%d %b %Y", "%d %B %Y", "%B %d, %Y", "%Y-%m-%d")
_TAG = re.compile(r"@@(\d{1,9})@@")  # digits, which no filter of a template changes or escapes


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The keyword arguments of `LLM.chat` that shape a request."""

    tools: Any = None  # these two are checked as they are read
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # implies no generation prompt
    reasoning_effort: str | None = None  # "none" switches thinking off, and any other on
    date: str | None = None  # what the template takes for today, as in 2026-12-31

    @classmethod
    def from_keywords(cls, method: str, keywords: Mapping[str, Any]) -> Self:
        check_names(f"{method}()", keywords, [field.name for field in fields(cls)], {})
        return cls(**keywords)

    def __post_init__(self) -> None:
        check_fields(self)
        extras = self.chat_template_kwargs or {}
        if any(name in extras for name in _RESERVED_VARIABLES):
            rule = f"must be a dict without {', '.join(_RESERVED_VARIABLES)}"
            raise field_error("chat_template_kwargs", f"{rule}, not {brief(extras)}")
        for form in _DATE_STRINGS if self.date is None else ():
            with contextlib.suppress(ValueError):  # Llama's variable names the day just as well
                day = datetime.datetime.strptime(str(extras.get("date_string")), form).date()
                object.__setattr__(self, "date", day.isoformat())
        if self.date is not None:
            try:
                datetime.date.fromisoformat(self.date)
            except ValueError:
                problem = f"must look like 2026-12-31, not {brief(self.date)}"
                raise field_error("date", problem) from None

    @property
    def variables(self) -> dict[str, Any]:
        """The caller's own, for the template. `chat_template_kwargs` has the last word."""
        given = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        variables: dict[str, Any] = {**given, **(self.chat_template_kwargs or {})}
        if effort := variables.get("reasoning_effort"):
            variables.setdefault("enable_thinking", effort != "none")
        return variables


@dataclass(frozen=True)
class Rendering:
    text: str
    turns: Sequence[Message]  # as the template got them
    lost: Sequence[Message]  # the caller's messages whose text it leaves out


class ChatRenderer:
    """What it remembers is found from a template alone, never from what a request says."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        image_placeholder: str | None,
        text_first: bool = False,
    ) -> None:
        """If `text_first`, the texts of a message with no image are joined as a text model's."""
        self._text_first = text_first or image_placeholder is None
        self._tokenizer = tokenizer
        self._templates = templates
        self._placeholder = image_placeholder
        self._markers_for = functools.lru_cache(16)(self._plain_text_markers)
        self._efforts_of = functools.lru_cache(16)(self._probe_efforts)
        self._takes_thinking_parts = functools.lru_cache(16)(self._probe_thinking_parts)

    @property
    def own_templates(self) -> list[str]:
        return list(self._templates.values())

    def template_for(self, options: ChatOptions) -> str:
        if (given := options.chat_template) is not None:
            if given not in self._templates and "{" not in given:
                raise field_error("chat_template", f"must be Jinja text, not {brief(given)}")
            return self._templates.get(given, given)
        name = "tool_use" if options.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequestError(
                "this model has no chat template, so it is probably a base model. Use its Instruct "
                "version, pass chat_template, or send raw text with generate() or --raw",
                param="chat_template",
            )
        if "{" not in self._templates[name]:
            raise InvalidRequestError(
                f"this model's chat template is only the name {brief(self._templates[name])}. Pass "
                "tokenizer= (--tokenizer) with the original model, or chat_template",
                param="chat_template",
            )
        return self._templates[name]

    def render_in_full(self, messages: Sequence[Message], options: ChatOptions) -> Rendering:
        """In the first arrangement of turns that the template takes and loses the least of.

        A twin conversation, each of whose texts ends in a numbered tag, shows what is lost.
        """
        tagged, owners = _with_tags(messages)
        best, refusal = None, InvalidRequestError("the conversation is empty")
        for turns, twin in zip(arrangements(messages), arrangements(tagged), strict=False):
            try:
                text = self.render(turns, options)
            except InvalidRequestError as error:
                refusal = error
                continue
            lost = []
            with contextlib.suppress(InvalidRequestError):  # by a template that checks the words
                shown = set(map(int, _TAG.findall(self.render(twin, options))))
                lost = [owner for number, owner in enumerate(owners) if number not in shown]
            if best is None or len(lost) < len(best.lost):
                best = Rendering(text, turns, lost)
            if not lost:
                break
        if best is None:
            raise refusal
        return best

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """Only what the template itself prints can be a control token or a turn marker."""
        if options.continue_final_message:
            *earlier, final = messages
            if not final.parts or not isinstance(final.parts[-1], str):
                raise field_error(
                    "continue_final_message", "needs a last message that ends in text"
                )
            parts = [*final.parts[:-1], final.parts[-1] + _CUT_HERE]
            messages = [*earlier, replace(final, parts=parts)]
        text = self._render(messages, options, inline_images=False)
        images = sum(len(message.images) for message in messages)
        if self._placeholder and text.count(self._placeholder) < images:
            # Templates print some messages as strings, such as the one that carries the tools.
            text = self._render(messages, options, inline_images=True)
        check_text("messages", text)
        return _cut(text) if options.continue_final_message else text

    def _render(
        self, messages: Sequence[Message], options: ChatOptions, inline_images: bool
    ) -> str:
        template = self.template_for(options)
        mark, mark_answer = self._markers_for(template)
        only_parts = (
            self.needs_parts(template) if self._text_first else not self._takes_strings(template)
        )
        shown = [
            {
                "role": message.role,
                "content": self._content(
                    message,
                    mark_answer if message.role == "assistant" else mark,
                    only_parts or (bool(message.images) and not inline_images),
                    template,
                ),
                **_marked(message.other_keys, mark),
            }
            for message in messages
        ]
        shown = [self._with_reasoning(turn, template) for turn in shown]
        variables = {
            **self._tokenizer.named_tokens,
            "documents": None,
            **_marked(self._with_known_effort(options.variables, template), mark),
            "messages": shown,
            "tools": _marked(options.tools or None, mark),
            "add_generation_prompt": options.add_generation_prompt
            and not options.continue_final_message,
        }
        return render(template, variables, options.date)

    def _content(self, message: Message, mark: Mark, as_parts: bool, template: str) -> Any:
        has_thought = any(isinstance(part, Thought) for part in message.parts)
        thinks = has_thought and self._takes_thinking_parts(template, message.role)

        def kind_of(part: object) -> str:
            if thinks and isinstance(part, Thought):
                return "thinking"
            return "text" if isinstance(part, str) else "image"

        # Adjacent texts are joined first, so that two halves cannot make a special token.
        separator = "\n" if self._text_first and not message.images else ""
        parts: list[dict[str, Any]] = []
        for kind, run in itertools.groupby(message.parts, kind_of):
            if kind == "image":
                parts.extend({"type": kind} for _ in run)
            else:
                parts.append({"type": kind, kind: mark(separator.join(map(str, run)))})
        if as_parts or thinks:
            return parts
        return "".join(part.get("text", self._placeholder or "") for part in parts)

    def _with_known_effort(self, variables: dict[str, Any], template: str) -> dict[str, Any]:
        """The nearest effort that the template takes, and the higher of two as near."""
        if "reasoning_effort" not in template:
            return variables
        effort = variables.get("reasoning_effort")
        if not effort and "enable_thinking" in variables and "enable_thinking" not in template:
            effort = "high" if variables["enable_thinking"] else "none"
        if effort not in _EFFORTS:
            return variables
        asked = _EFFORTS.index(effort)
        known = [level for level in self._efforts_of(template) if level or not asked]
        nearest = min(known, key=lambda level: (abs(level - asked), -level), default=asked)
        return variables | {"reasoning_effort": _EFFORTS[nearest]}

    def _probe_efforts(self, template: str) -> list[int]:
        """Their places in `_EFFORTS`."""
        if learnt := next((each for sign, each in EFFORTS.items() if sign in template), None):
            return list(map(_EFFORTS.index, learnt))
        asking = (ChatOptions(reasoning_effort=effort).variables for effort in _EFFORTS)
        return [i for i, own in enumerate(asking) if self._probe(template, "user", "x", **own)]

    def _with_reasoning(self, turn: dict[str, Any], template: str) -> dict[str, Any]:
        """An earlier thought, in every place where a template may look for it."""
        thought = next((turn[key] for key in REASONING_KEYS if turn.get(key)), None)
        if turn["role"] != "assistant" or not isinstance(thought, str):
            return turn
        if not self._takes_thinking_parts(template, "assistant"):
            return turn | dict.fromkeys(REASONING_KEYS, thought)
        content = turn["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        others = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
        return others | {"content": [{"type": "thinking", "thinking": thought}, *parts]}

    def _probe_thinking_parts(self, template: str, role: str) -> bool:
        """Mistral's do. Others refuse such a part, skip it, or print it as Python would."""
        thought = {role: [{"type": "thinking", "thinking": _CUT_HERE}]}
        text = self._probe(
            template, "user assistant" if role != "system" else "system user", "x", thought
        )
        return _CUT_HERE.strip() in text and '"thinking":' not in text

    def needs_parts(self, template: str) -> bool:
        """Whether it is a vision model's that shows text only in a list. The model may have come
        without its tower."""
        if "image" not in template or self._takes_strings(template):
            return False
        text = _CUT_HERE.strip()
        return text in self._probe(template, "user", [{"type": "text", "text": text}])

    def _takes_strings(self, template: str) -> bool:
        """Some vision templates loop over the content, and print nothing of a plain string."""
        return _CUT_HERE.strip() in self._probe(template, "user", _CUT_HERE.strip())

    def _plain_text_markers(self, template: str) -> tuple[Mark, Mark]:
        """For any text, and for an earlier answer, in which the marks of a thought stay tokens.

        Turn markers need not be flagged special, so they are found by trying the templates. The
        model knows those of its own templates, whichever template a request brings.
        """
        templates = {template, *self._templates.values()}
        frames = [
            self._probe(each, roles, content)
            for each in templates
            for roles in _PROBES
            for content in ("x", [{"type": "text", "text": "x"}])
        ]
        marker = functools.partial(self._tokenizer.plain_text_marker, "\0".join(frames))
        return marker(), marker((thinking_marks(templates) or ())[:2])

    def _probe(
        self,
        template: str,
        roles: str,
        content: object,
        by_role: Mapping[str, object] | None = None,
        **variables: object,
    ) -> str:
        """A made-up conversation as the template prints it, or nothing if it refuses."""
        messages = [{"role": r, "content": (by_role or {}).get(r, content)} for r in roles.split()]
        variables |= {"messages": messages, "tools": None, "add_generation_prompt": True}
        with contextlib.suppress(InvalidRequestError):
            return render(template, self._tokenizer.named_tokens | variables)
        return ""


def thinking_marks(templates: Collection[str]) -> ThinkingMarks | None:
    """Those that open and close a thought, if the templates mention any."""
    shown = (each for each in THINKING_MARKS if any(m in t for m in each[:2] for t in templates))
    return next(shown, None)


def _marked(data: Any, mark: Mark, depth: int = 0) -> Any:
    if depth > 100:
        raise InvalidRequestError("a message or tool is nested over 100 levels deep")
    if isinstance(data, str):
        return mark(data)
    if isinstance(data, Mapping):
        return {_marked(key, mark): _marked(value, mark, depth + 1) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_marked(item, mark, depth + 1) for item in data]
    return data


def _with_tags(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """Each text ends in a number, at which the second list has the message that it is from."""
    tagged = []
    owners: list[Message] = []
    for message in messages:
        parts = list(message.parts)
        for index, part in enumerate(parts):
            if isinstance(part, str) and part.strip():
                parts[index] = f"{part}@@{len(owners)}@@"
                owners.append(message)
        tagged.append(replace(message, parts=parts))
    return tagged, owners


def _cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT_HERE.strip())
    if not found:
        problem = "is set, but the template leaves out the last message"
        raise field_error("continue_final_message", problem)
    return before if after.startswith(" ") else before.rstrip()
