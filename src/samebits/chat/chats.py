"""A conversation's way to a request: its tools, its thinking, and what its caller is told."""

import functools
from dataclasses import replace
from typing import Protocol, runtime_checkable

from samebits.chat.grammars.constraint import ChatRequest, Constrainer, Constraint, StructuredAnswer
from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.templates.renderer import ChatOptions, ChatRenderer, thinking_marks
from samebits.chat.thinking import channels
from samebits.chat.thinking.base import Thinking
from samebits.chat.thinking.marks import Calls, Mark
from samebits.chat.thinking.reading import MarkedThinking
from samebits.chat.tools import history
from samebits.chat.tools.declarations import read_tool_choice
from samebits.chat.tools.description import with_description
from samebits.chat.tools.formats import BARE, format_of
from samebits.engine.requests.request import Request
from samebits.params import SamplingParams, refuse_length_overrides


@runtime_checkable
class _Calling(Protocol):
    """The constraint of a request that may call tools."""

    opener: str

    def are_calls(self, text: str) -> bool: ...


class Chats:
    def __init__(
        self, renderer: ChatRenderer, tokenizer: Tokenizer, constrainer: Constrainer
    ) -> None:
        self._renderer = renderer
        self._constrainer = constrainer
        self._probe = functools.lru_cache(16)(
            functools.partial(history.TemplateSupport.of, renderer)
        )
        # A model thinks as its own templates taught it to, whichever one a request brings.
        self._thinking_with = functools.lru_cache(16)(
            lambda template: _thinking([template, *renderer.own_templates], tokenizer)
        )

    def for_template(self, messages: object, options: ChatOptions) -> tuple[object, ChatOptions]:
        """Some templates order the model to call a tool, so under "none" it is shown none."""
        if read_tool_choice(options) is None and options.tools:
            options = replace(options, tools=None)
        if history.has_tool_turns(messages):
            messages = history.replayable(messages, self._support(options))
        if options.tools:
            support = self._support(options)
            if declared := support.format.declared:
                tools = [{**t, "function": declared(dict(t["function"]))} for t in options.tools]
                options = replace(options, tools=tools)
            options = history.under_own_name(options, support.format)
            if not support.shows_tools:
                messages = with_description(messages, options.tools, support.format)
        return messages, options

    def request(
        self, plain: Request, params: SamplingParams | None, options: ChatOptions
    ) -> Request:
        """`plain` holds the prompt that was made of what `for_template` gave."""
        constraint = self._constraint(options, params)
        thinking = self._thinking_with(self._renderer.template_for(options))
        thinking = thinking and thinking.after(
            plain.prompt.token_ids, options.continue_final_message
        )
        if thinking:
            # `replace` checks the budget afresh.
            budget = replace(params).thinking_token_budget if params else None
            thinking = replace(thinking, budget=budget)
            if isinstance(thinking, MarkedThinking) and isinstance(constraint, _Calling):
                opener = Mark.of(constraint.opener, thinking.tokenizer)
                calls = Calls(opener, constraint.are_calls, plain.sampling.end_tokens)
                thinking = replace(thinking, calls=calls)
            elif budget is not None and constraint is None:
                plain = replace(plain, grammar=thinking.before(None, plain.variant.vocabulary, ()))
        request = ChatRequest(
            **vars(plain),
            thinking=thinking,
            warnings=plain.prompt.warnings,
            if_it_thinks=_unwanted_thinking(options),
        )
        return self._constrainer.constrain(request, constraint)

    def _constraint(self, options: ChatOptions, params: SamplingParams | None) -> Constraint | None:
        answer = StructuredAnswer.asked_by(params)
        if (choice := read_tool_choice(options)) is None:
            return answer
        if params is not None:
            refuse_length_overrides(params, "tools")
        from samebits.chat.tools.calling import ToolCalling

        support = self._support(options)
        is_untaught = format_of(self._renderer.template_for(options)) is BARE
        if choice.is_required and is_untaught and not support.shows_tools:
            choice = replace(choice, is_parallel=False)  # or it repeats its calls without end
        return ToolCalling(choice, support.format, answer, params.cache_salt if params else None)

    def _support(self, options: ChatOptions) -> history.TemplateSupport:
        template = self._renderer.template_for(options)
        return self._probe(template, format_of(template))


def _thinking(templates: list[str], tokenizer: Tokenizer) -> Thinking | None:
    has_channels = any(format_of(template).style == "channels" for template in templates)
    if has_channels and channels.has_marks(tokenizer):
        return channels.Channels(tokenizer=tokenizer)
    marks = thinking_marks(templates)
    return marks and MarkedThinking.between(marks, tokenizer)


def _unwanted_thinking(options: ChatOptions) -> list[str]:
    if options.variables.get("enable_thinking") is False:
        return ["the model thought all the same, since its chat template has no such switch"]
    return []
