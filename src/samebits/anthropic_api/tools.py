"""The tools of `/v1/messages` as a chat's functions."""

import json
from collections.abc import Sequence
from typing import Any

from samebits.anthropic_api.body import ToolChoice, flag, known_keys
from samebits.util.validation import Json, brief, check_text, field_error

_MODES = {"auto": "auto", "any": "required", "none": "none"}


class Tools:
    """A deferred tool is kept from the model until the conversation loads it."""

    def __init__(self, declared: Sequence[Json]) -> None:
        self._declared: dict[str, tuple[Json, str]] = {}  # each function, and where it was written
        self._hidden: set[str] = set()
        for index, tool in enumerate(declared):
            name = self._declare(tool, f"tools[{index}]")
            if len(self._declared) <= index:
                raise field_error(f"tools[{index}].name", f"repeats the name {brief(name)}")

    def load(self, tool: Any, where: str) -> str:
        """This and `remove` give the words that stand in the conversation in the block's place."""
        match tool:
            case {"type": "tool_definition", "definition": definition}:
                name = self._declare(definition, f"{where}.definition")
            case _:
                name = self._named(tool, where)
        self._hidden.discard(name)
        return f"The tool {name} can now be called."

    def remove(self, tool: Any, where: str) -> str:
        self._hidden.add(name := self._named(tool, where))
        return f"The tool {name} can no longer be called."

    def for_chat(self, choice: ToolChoice) -> tuple[Json, dict[str, str]]:
        """The chat's fields, and where their pieces came from."""
        if (choice.type == "tool") != (choice.name is not None):
            raise field_error("tool_choice.name", "must be set if, and only if, its type is tool")
        hidden = self._hidden - {choice.name}
        shown = [each for name, each in self._declared.items() if name not in hidden]
        if choice.type == "any" and not shown:
            raise field_error("tool_choice", 'has the type "any", but there are no tools')
        origins: dict[str, str] = {}
        for index, (_, where) in enumerate(shown):
            place = f"tools[{index}].function"
            origins |= {place: where, f"{place}.parameters": f"{where}.input_schema"}
        named = {"type": "function", "function": {"name": choice.name}}
        fields = {
            "tools": [{"type": "function", "function": function} for function, _ in shown],
            "tool_choice": _MODES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        return fields, origins

    def _declare(self, tool: Any, where: str) -> str:
        match tool:
            case {"type": kind} if kind not in ("custom", None):
                problem = "which is not offered: only tools with their own input_schema are"
                raise field_error(where, f"has the type {brief(kind)}, {problem}")
            case {"name": str(name), "input_schema": schema, **rest}:
                known = ("type", "description", "strict", "defer_loading", "input_examples")
                keys = known_keys(rest, where, *known)
            case _:
                form = '{"name": "f", "input_schema": {...}}'
                raise field_error(where, f"must look like {form}, not {brief(tool)}")
        # A template prints keys in their order, so they get the one that chat clients send.
        function = {"name": name, "description": _description(keys, where), "parameters": schema}
        function["strict"] = flag(keys, "strict", where) if "strict" in keys else None
        self._declared[name] = {k: v for k, v in function.items() if v is not None}, where
        if flag(keys, "defer_loading", where):
            self._hidden.add(name)
        return name

    def _named(self, reference: Any, where: str) -> str:
        match reference:
            case {"type": "tool_reference", "name": str(name)} | {"tool_name": str(name)}:
                if name not in self._declared:
                    raise field_error(where, f"names {brief(name)}, which is not among the tools")
                return name
        raise field_error(where, f"must be a tool_reference with a name, not {brief(reference)}")


def _description(keys: Json, where: str) -> str | None:
    text = check_text(f"{where}.description", keys.get("description", ""))
    if examples := keys.get("input_examples"):
        return f"{text}\n\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return text if "description" in keys else None
