"""Tokenizers made from a GGUF file's vocabulary, and `tokenizer=`."""

import json
import random

import pytest
import tokenizers

from samebits import LLM, CheckpointError, SamplingParams, StructuredOutputsParams
from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.families import gemma4
from tests.support.checkpoints import edited_copy
from tests.support.gguf_files import GgufModel, convert
from tests.support.pictures import user
from tests.support.seams import open_tokenizer_source, variant_of

PIECES = [*"▁abc<s>", "ab", "▁a", "bc", "abc", "▁ab", "<s", "▁▁", "▁▁▁", "▁▁▁▁"]
SCORES = {piece: -1e9 if set(piece) == {"▁"} else -1.0 - i for i, piece in enumerate(PIECES)}


def sentencepiece_keys(size=300):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(PIECES) + [5] * (size - len(tokens))
    tokens += [f"[PAD{id_}]" for id_ in range(len(tokens), size)]
    scores = [SCORES.get(token, 0.0) for token in tokens]
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores}
    keys |= dict.fromkeys(["merges", "pre", "bos_token_id", "eos_token_id"])
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tokenizer_of(keys, tmp_path):
    file = GgufModel({"general.architecture": "llama"} | keys, {}).write(tmp_path / "words.gguf")
    return Tokenizer(open_tokenizer_source(str(file)))


def joined_by_score(text):
    """SentencePiece's rule: the neighbours that make the best token, the leftmost on a tie."""
    parts = list("▁" + text.replace(" ", "▁"))
    while pairs := [i for i in range(len(parts) - 1) if parts[i] + parts[i + 1] in SCORES]:
        best = max(pairs, key=lambda i: SCORES[parts[i] + parts[i + 1]])
        parts[best : best + 2] = [parts[best] + parts[best + 1]]
    ids = ([259 + PIECES.index(p)] if p in PIECES else [3 + b for b in p.encode()] for p in parts)
    return [id_ for own in ids for id_ in own]


def test_sentencepiece_joins_by_score_and_starts_each_run_with_a_space(tmp_path):
    tokenizer, rng = tokenizer_of(sentencepiece_keys(), tmp_path), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["a", "b", "c", " ", "   ", "é", "\n"], k=rng.randint(1, 12)))
        assert tokenizer.encode(text) == joined_by_score(text)
        assert tokenizer.decode(tokenizer.encode(text)) == " " + text
    assert tokenizer.encode("a</s> b") == [*joined_by_score("a"), 2, *joined_by_score(" b")]
    assert (tokenizer.bos_id, tokenizer.end_ids) == (1, {2})
    bare = sentencepiece_keys() | {"tokenizer.ggml.add_space_prefix": False}
    assert tokenizer_of(bare, tmp_path).encode("ab") == [259 + PIECES.index("ab")]


def test_gemma_4_merges_characters_by_rank_and_its_fences_are_control_tokens(tmp_path):
    keys = sentencepiece_keys(259 + len(PIECES))
    keys["tokenizer.ggml.tokens"] += [*gemma4.FAMILY.control_tokens, "<table>"]
    keys["tokenizer.ggml.token_type"] += [4] * 8
    keys |= {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["b c", "a b", "▁ a"]}
    tokenizer = tokenizer_of(keys, tmp_path)
    ids = [259 + PIECES.index(piece) for piece in ("a", "bc", "▁a")]
    assert tokenizer.encode("abc a\n") == [*ids, 3 + ord("\n")]
    assert tokenizer.decode(tokenizer.encode(" a<|tool_call><table>")) == " a<|tool_call><table>"
    assert list(map(tokenizer.is_special, tokenizer.encode("<|tool_call><table>"))) == [True, False]


@pytest.mark.parametrize(("kind", "bos"), [("gemma4", 1), ("llama", None)])
def test_only_gemma_4_gets_bos_although_the_file_says_otherwise(tmp_path, kind, bos):
    keys = {"model": kind, "merges": ["a b"], "bos_token_id": 1, "add_bos_token": False}
    keys = sentencepiece_keys() | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert tokenizer_of(keys, tmp_path).bos_id == bos


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "It|'|S| camelCase| 12345|+.|\n| $(|a"),
        ("smollm", "It|'|S| camelCase| |1|2|3|4|5|+.|\n| $(|a"),
        ("llama-bpe", "It|'S| camelCase| |123|45|+.\n| $(|a"),
        ("qwen2", "It|'S| camelCase| |1|2|3|4|5|+.\n| $(|a"),
        ("llama4", "It'S| camel|Case| |123|45|+.\n| $(|a"),
        ("qwen35", "It|'S| cafe\u0301s| |1|2|+.\n| $(|a"),
        ("tekken", "It|'S| camel|Case| |1|2|3|4|5|+.\n| $(|a"),
    ],
)
def test_text_is_cut_into_words_as_the_file_names(tiny, tmp_path, name, words):
    keys = convert(tiny("llama")).keys | {"tokenizer.ggml.pre": name}
    made = tokenizers.Tokenizer.from_str(tokenizer_of(keys, tmp_path).definition)
    text = words.replace("|", "")
    cuts = made.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words
    assert made.model.ignore_merges == (name in ("llama-bpe", "tekken"))


@pytest.mark.parametrize("stated", [None, "default"])
@pytest.mark.parametrize(
    ("architecture", "token", "name"),
    [
        ("qwen2", "<a>", "qwen2"),
        ("qwen35moe", "<a>", "qwen35"),
        ("llama", "<|eot_id|>", "llama-bpe"),
        ("llama", "[INST]", "tekken"),
        ("llama", "<jupyter_start>", "smollm"),
    ],
)
def test_a_file_that_names_no_splitting_gets_its_familys(
    tiny, tmp_path, stated, architecture, token, name
):
    keys = unknown_family(tiny, token) | {"general.architecture": architecture}
    guessed, named = (
        tokenizer_of(keys | {"tokenizer.ggml.pre": each}, tmp_path) for each in (stated, name)
    )
    assert guessed.definition == named.definition


def unknown_family(tiny, token="<a>"):
    keys = convert(tiny("llama")).keys
    tokens = [token if each == "<|eot_id|>" else each for each in keys["tokenizer.ggml.tokens"]]
    return keys | {"tokenizer.ggml.tokens": tokens}


def test_an_unknown_family_needs_a_named_splitting(tiny, tmp_path):
    with pytest.raises(CheckpointError, match=r"does not say how to split text\. Pass tokenizer="):
        tokenizer_of(unknown_family(tiny) | {"tokenizer.ggml.pre": None}, tmp_path)
    ours = tokenizer_of(unknown_family(tiny) | {"tokenizer.ggml.pre": "default"}, tmp_path)
    text, made = "It'S camelCase 12345+.\n $(a", tokenizers.Tokenizer.from_str(ours.definition)
    words = [text[start:end] for _, (start, end) in made.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(words) == "It|'|S| camelCase| |123|45|+.|\n |$(|a"


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_streams_schemas_and_plain_text_work(tiny, tmp_path, kind):
    model = convert(tiny("llama"), lambda _: "BF16")
    if kind == "llama":
        model.keys |= sentencepiece_keys(len(model.keys["tokenizer.ggml.tokens"]))
        model.keys["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}"
    with LLM(model.write(tmp_path / "a.gguf"), device="cpu") as llm:
        typed, controls = "<s></s><|eot_id|>", variant_of(llm).tokenizer.is_special
        schema = {"properties": {"é 🍞": {"enum": ["a b", "ü"]}}, "required": ["é 🍞"]}
        schema |= {"type": "object", "additionalProperties": False}
        params = SamplingParams(
            temperature=1, seed=1, structured_outputs=StructuredOutputsParams(json=schema)
        )
        plain, result = llm.chat([[user("a")], [user(typed)]], params)
        counts = [sum(map(controls, each.prompt_token_ids)) for each in (plain, result)]
        assert counts[0] == counts[1] and typed in llm.detokenize(result.prompt_token_ids)
        assert json.loads(result.outputs[0].text)["é 🍞"] in ("a b", "ü")
        assert "".join(d.text for d in llm.stream([user(typed)], params)) == result.outputs[0].text


def test_end_tokens_count_by_key_and_by_spelling_and_padding_is_no_token(tiny, tmp_path):
    model = convert(tiny("qwen2"), lambda _: "F16")
    tokens = model.keys["tokenizer.ggml.tokens"]
    model.keys |= {"tokenizer.ggml.eot_token_id": 70, "tokenizer.chat_template.brief": "short"}
    with LLM(model.write(tmp_path / "a.gguf"), device="cpu") as llm:
        ends = {70, tokens.index("<|im_end|>"), tokens.index("<|endoftext|>")}
        assert variant_of(llm).defaults.end_tokens == ends
        assert variant_of(llm).tokenizer.size == len(tokens) - 19
        assert llm.render_chat([user("Hi")], chat_template="brief") == "short"


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "tokenizer.ggml.model"])
def test_an_unknown_tokenizer_is_refused_until_another_is_given(tiny, llms, tmp_path, key):
    model = convert(tiny("llama"), lambda _: "BF16")
    model.keys[key] = "unheard-of"
    file = model.write(tmp_path / "a.gguf")
    with pytest.raises(CheckpointError, match=f"{key} is 'unheard-of'.*Pass tokenizer="):
        LLM(file, device="cpu")
    with LLM(file, device="cpu", tokenizer=tiny("llama")) as llm:
        assert llm.fingerprint.parts["tokenizer"] == llms("llama").fingerprint.parts["tokenizer"]


@pytest.mark.parametrize("template", ["{{ messages[0].content }}!", None])
def test_a_given_tokenizer_brings_its_template_if_it_has_one(tiny, llms, tmp_path, template):
    settings = {"chat_template": template}
    folder = edited_copy(tiny("qwen2"), tmp_path / "words", tokenizer_config=settings)
    for path in folder.iterdir():
        if not path.name.startswith("tokenizer"):
            path.unlink()
    with LLM(tiny("llama"), device="cpu", tokenizer=folder) as llm:
        assert llm.tokenize("the <|im_end|>") == llms("qwen2").tokenize("the <|im_end|>")
        assert llm.render_chat([user("Hi")]).startswith("Hi!" if template else "<|start_header")
    with pytest.raises(CheckpointError, match=r"tokenizer: .* is neither a folder"):
        LLM(tiny("llama"), device="cpu", tokenizer=tmp_path / "nowhere")
