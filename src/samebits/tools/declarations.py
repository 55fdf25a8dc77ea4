"""`tools` and `tool_choice`, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebits.checks import brief
from samebits.errors import InvalidRequestError
from samebits.prompts.chat import ChatOptions

MAX_TOOLS = 128

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_TOOL_FORM = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
_CHOICE_FORM = '"none", "auto", "required" or {"type": "function", "function": {"name": "f"}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON Schema of type object
    param: str  # where the request holds that schema


@dataclass(frozen=True)
class ToolChoice:
    tools: Sequence[Tool]  # those that may be called
    is_required: bool
    is_parallel: bool


def read_tool_choice(options: ChatOptions) -> ToolChoice | None:
    """None if no tool may be called."""
    tools = _read_tools(options.tools)
    match options.tool_choice:
        case "none":
            return None
        case None | "auto":
            return ToolChoice(tools, False, options.parallel_tool_calls) if tools else None
        case "required":
            if not tools:
                raise _fault("tool_choice", 'is "required", but there are no tools')
            return ToolChoice(tools, True, options.parallel_tool_calls)
        case {"type": "function", "function": {"name": name}}:
            if not (named := [tool for tool in tools if tool.name == name]):
                raise _fault("tool_choice", f"names {brief(name)}, which is not among the tools")
            return ToolChoice(named, True, False)
    raise _fault("tool_choice", f"must be {_CHOICE_FORM}, not {brief(options.tool_choice)}")


def _read_tools(declared: object) -> list[Tool]:
    if declared is None:
        return []
    if not isinstance(declared, list | tuple):
        raise _fault("tools", f"must be a list such as [{_TOOL_FORM}], not {brief(declared)}")
    if len(declared) > MAX_TOOLS:
        raise _fault("tools", f"has {len(declared):,} entries, and the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(declared):
        tool = _read_tool(entry, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise _fault(f"tools[{index}].function.name", f"repeats the name {tool.name!r}")
    return list(tools.values())


def _read_tool(entry: object, where: str) -> Tool:
    match entry:
        case {"type": "function", "function": {"name": name, **function}}:
            parameters = function.get("parameters")
        case _:
            raise _fault(where, f"must look like {_TOOL_FORM}, not {brief(entry)}")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        problem = f"must be 1 to 128 ASCII letters, digits or _.:/-, not {brief(name)}"
        raise _fault(f"{where}.function.name", problem)
    where += ".function.parameters"
    parameters = {} if parameters is None else parameters
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise _fault(where, f"must be a JSON Schema of type object, not {brief(parameters)}")
    filled = {keyword for keyword, value in parameters.items() if value not in ({}, [])}
    if filled <= {"type", "title", "description", "$schema"}:  # a tool without parameters
        parameters = {"additionalProperties": False, **parameters}
    return Tool(name, {"type": "object", **parameters}, where)


def _fault(where: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where} {problem}", param=where)
