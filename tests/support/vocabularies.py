"""Tiny byte-level tokenizers, with each family's control tokens and a template in its style."""

import json
from dataclasses import dataclass, replace

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

_WORDS = (
    "the of and to in is it that for on with as at by this what a an are you user assistant "
    "system name colour bread water true false null red blue green square circle one two three"
)
_PIECES = ["ĊĊ", '":', '",', '{"', '"}', 'Ġ"', "Ã©", "ing", "er", "ed"]

_CONTENT = (
    "{% macro body(m) %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)
_HEADERS = _CONTENT + (
    "{{ bos_token }}{% if tools %}OPENsystemCLOSE\n\nCall a function as "
    '{"name": ..., "parameters": ...}: {{ tools | tojson }}END{% endif %}'
    "{% for m in messages %}OPEN{{ 'ipython' if m.role == 'tool' else m.role }}CLOSE\n\n"
    "{{ body(m) }}{% for call in m.tool_calls or [] %}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    "{% endfor %}END{% endfor %}"
    "{% if add_generation_prompt %}OPENassistantCLOSE\n\n{% endif %}"
)
_CHATML = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: {{ tools | tojson }}"
    "<|im_end|>\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FENCED_IMAGES = _CONTENT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
_SEEING_CHATML = _FENCED_IMAGES + _CHATML.replace("{{ m.content }}", "{{ body(m) }}")
_THINKING_CHATML = _SEEING_CHATML + (
    "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
# Like Qwen3.5's, this one opens the thinking itself, and writes calls as nested tags.
_TAGGED_CHATML = _FENCED_IMAGES + (
    "{% if tools %}<|im_start|>system\nCall these as <tool_call><function=NAME>: "
    "{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ body(m) }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
# Like Gemma's, this one knows no tools, and calls the assistant "model".
_TURNS = _CONTENT.replace("IMAGE", "<start_of_image>") + (
    "{{ bos_token }}{% for m in messages %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ body(m) }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_INSTRUCTIONS = _CONTENT + (
    "{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
    "{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}{{ body(m) }}"
    "{% for call in m.tool_calls or [] %}[TOOL_CALLS]{{ call.function.name }}[ARGS]"
    "{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ body(m) }}[/TOOL_RESULTS]"
    "{% else %}[INST]{{ body(m) }}[/INST]{% endif %}{% endfor %}"
)
# Like SmolVLM's first template, this one prints nothing of a plain string.
_UTTERANCES = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def _headers(opening, closing, end):
    template = _HEADERS.replace("IMAGE", "<|image|>").replace("OPEN", opening)
    return template.replace("CLOSE", closing).replace("END", end)


@dataclass(frozen=True)
class Vocabulary:
    special: list[str]
    template: str
    eos: str
    bos: str | None = None
    adds_bos: bool = False
    plain_added: tuple[str, ...] = ()
    named: tuple[tuple[str, str], ...] = ()

    def build(self):
        vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        merges = []
        for piece in [*_PIECES, *(f"Ġ{word}" for word in _WORDS.split())]:
            for end in range(2, len(piece) + 1):
                if piece[:end] not in vocabulary:
                    vocabulary[piece[:end]] = len(vocabulary)
                    merges.append((piece[: end - 1], piece[end - 1]))
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in self.plain_added])
        tokenizer.add_special_tokens(self.special)
        if self.adds_bos:
            tokenizer.post_processor = processors.TemplateProcessing(
                single=f"{self.bos} $A",
                special_tokens=[(self.bos, tokenizer.token_to_id(self.bos))],
            )
        return tokenizer

    def save(self, folder, tokenizer=None):
        (tokenizer or self.build()).save(str(folder / "tokenizer.json"))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.bos,
            "eos_token": self.eos,
            "chat_template": self.template,
            **dict(self.named),
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")


def _named(names):
    return [f"<|{name}|>" for name in names.split()]


_LLAMA3_TOKENS = "begin_of_text end_of_text start_header_id end_header_id eom_id eot_id python_tag"
_LLAMA3 = {
    "template": _headers("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "eos": "<|eot_id|>",
    "bos": "<|begin_of_text|>",
    "adds_bos": True,
}
LLAMA3 = Vocabulary(_named(_LLAMA3_TOKENS), **_LLAMA3)
MLLAMA = Vocabulary(_named(_LLAMA3_TOKENS + " image"), **_LLAMA3)
LLAMA4 = Vocabulary(
    _named(
        "begin_of_text end_of_text header_start header_end eom eot python_start python_end "
        "image_start image_end tile_x_separator tile_y_separator image patch"
    ),
    _headers("<|header_start|>", "<|header_end|>", "<|eot|>"),
    eos="<|eot|>",
    bos="<|begin_of_text|>",
    adds_bos=True,
)
QWEN2 = Vocabulary(
    _named("endoftext im_start im_end"),
    _CHATML,
    eos="<|im_end|>",
    plain_added=("<tool_call>", "</tool_call>"),
)
QWEN3 = Vocabulary(
    _named("endoftext im_start im_end vision_start vision_end image_pad video_pad"),
    _THINKING_CHATML,
    eos="<|im_end|>",
    plain_added=("<tool_call>", "</tool_call>", "<think>", "</think>"),
)
QWEN2_5_VL = replace(QWEN2, special=QWEN3.special, template=_SEEING_CHATML)
QWEN3_5 = replace(QWEN3, template=_TAGGED_CHATML)
_GEMMA_IMAGE = (
    ("boi_token", "<start_of_image>"),
    ("eoi_token", "<end_of_image>"),
    ("image_token", "<image_soft_token>"),
)
GEMMA3 = Vocabulary(
    ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *dict(_GEMMA_IMAGE).values()],
    _TURNS,
    eos="<eos>",
    bos="<bos>",
    adds_bos=True,
    named=(("pad_token", "<pad>"), *_GEMMA_IMAGE),
)
_MISTRAL_TOKENS = (
    "<s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [ARGS]"
)
MISTRAL = Vocabulary(_MISTRAL_TOKENS.split(), _INSTRUCTIONS, eos="</s>", bos="<s>", adds_bos=True)
MISTRAL3 = replace(
    MISTRAL,
    special=[*MISTRAL.special, "[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    template=_INSTRUCTIONS.replace("IMAGE", "[IMG]"),
)
IDEFICS3 = Vocabulary(
    [
        *_named("endoftext im_start im_end"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        *["<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"],
    ],
    _UTTERANCES,
    eos="<end_of_utterance>",
    bos="<|im_start|>",
    named=(("pad_token", "<|im_end|>"),),
)
