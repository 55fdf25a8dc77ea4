"""One tiny checkpoint that has every family's marks, and small templates in each one's style."""

from dataclasses import replace

from tests.support.checkpoints import make_checkpoint
from tests.support.vocabularies import GEMMA3, MISTRAL, QWEN2, QWEN3, QWEN3_5

_VOCABULARY = replace(
    QWEN2,
    special=[*QWEN2.special, *MISTRAL.special[2:], "[CALL_ID]", "[THINK]", "[/THINK]"],
    plain_added=QWEN3.plain_added,
)

# Gemma 4's are flagged as in its GGUF files, where most are not special.
_GEMMA4 = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
_OTHERS = (
    "<|turn> <turn|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|> <|call|>"
)
WITH_CONTROLS = replace(
    QWEN2, special=[*QWEN2.special, *_OTHERS.split()], plain_added=tuple(_GEMMA4.split())
)

OPENS_ITSELF = QWEN3.template
OPENED = QWEN3_5.template
SPECIAL_MARKS = "[THINK]Draft first.[/THINK]" + MISTRAL.template
WITHOUT_TOOLS = GEMMA3.template


def make_thinker(folder, tokenizer=None, recipe="qwen2"):
    """Its own template does not think, so a request picks one with `following`."""
    tokenizer = tokenizer or _VOCABULARY.build()
    sizes = {"vocab_size": tokenizer.get_vocab_size()}
    sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    make_checkpoint(recipe, folder, **sizes, eos_token_id=tokenizer.token_to_id(_VOCABULARY.eos))
    (folder / "generation_config.json").write_text("{}")
    _VOCABULARY.save(folder, tokenizer)
    return folder


def following(template, **variables):
    """Keywords for `LLM.chat`."""
    return {
        "chat_template": template,
        "chat_template_kwargs": variables,
    }
