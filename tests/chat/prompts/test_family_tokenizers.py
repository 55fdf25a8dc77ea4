"""Where an architecture, or Gemma's kind of vocabulary, decides how text becomes tokens."""

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from samebits import LLM, SamplingParams, StructuredOutputsParams
from samebits.chat.prompts.tokenizer import Tokenizer as OurTokenizer
from samebits.checkpoint.source import Source
from samebits.families import ARCHITECTURES
from samebits.families.family import Architecture
from tests.support import vocabularies
from tests.support.checkpoints import edited_copy, write_json
from tests.support.seams import variant_of

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXT = "'The' camelCase ÉcoleÉté It's 12345 a./\n/ नमस्ते e\u0301  \n x"


def words_of(tokenizer):
    text = tokenizer.normalizer.normalize_str(TEXT) if tokenizer.normalizer else TEXT
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("model_type", "own_class"),
    [
        ("mistral", ARCHITECTURES["mistral"].tokenizer_class),
        ("qwen3_5_moe_text", "Qwen3_5Tokenizer"),
    ],
)
def test_a_wrong_stored_pattern_is_replaced(tmp_path, model_type, own_class):
    stored = vocabularies.MISTRAL.build()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")
    stored.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    vocabularies.MISTRAL.save(tmp_path, stored)
    write_json(tmp_path / "config.json", {"model_type": model_type})
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    if model_type == "mistral":  # by itself, transformers mends only vocabularies of full size
        mend = transformers.TokenizersBackend._patch_mistral_regex
        theirs = mend(theirs, tmp_path, is_local=True, fix_mistral_regex=True)
    ours = OurTokenizer(Source("a", tmp_path), Architecture(None, tokenizer_class=own_class))
    assert words_of(ours._inner) == words_of(theirs) != words_of(stored)


@pytest.mark.parametrize("named_class", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_the_stored_rules_outrank_those_of_the_named_class(tmp_path, named_class):
    stored, text = vocabularies.QWEN2.build(), "3\n\n45 The bread"
    digits = pre_tokenizers.Digits(individual_digits=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stored.pre_tokenizer = as_bytes
    without_digits = stored.encode(text).ids
    stored.pre_tokenizer = pre_tokenizers.Sequence([digits, as_bytes])  # as SmolLM2's
    stored.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": named_class})
    ours = OurTokenizer(Source("a", tmp_path))
    assert ours.encode(text) == stored.encode(text).ids != without_digits


def sentencepiece(special, added=()):
    pieces = ["<unk>", *special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Hi", "▁H", "▁Hi"]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, "▁▁", *added])}
    merges = [("▁", "H"), ("▁H", "i"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(["<unk>", *special])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    return tokenizer


def test_mistrals_sentencepiece_pipeline_is_used_as_stored(tiny, tmp_path):
    folder, stored = edited_copy(tiny("mistral"), tmp_path / "a"), sentencepiece(["<s>", "</s>"])
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    stored.normalizer = normalizers.Sequence(steps)
    stored.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    with LLM(folder, device="cpu") as llm:
        for text in [" Hi", "Hi</s>Hi"]:
            assert llm.tokenize(text) == theirs.encode(text, add_special_tokens=False)


def test_gemmas_added_runs_of_spaces_are_spaces(tiny, tmp_path):
    added = ["▁▁▁", "\n\n", "<table>", "</s>"]
    stored = sentencepiece(["<pad>", "<eos>", "<bos>", "<mask>"], added)
    stored.normalizer = normalizers.Replace(" ", "▁")
    ends = {"eos_token_id": stored.token_to_id("<eos>")}
    folder = edited_copy(tiny("llama"), tmp_path / "a", config=ends, generation_config=ends)
    stored.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GemmaTokenizer", "eos_token": "<eos>"}
    write_json(folder / "tokenizer_config.json", settings)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    spaces, text = stored.token_to_id("▁▁▁"), "Hi  Hi\n\n<table></s> é"
    with LLM(folder, device="cpu") as llm:
        ids = llm.tokenize(text)
        assert ids == theirs.encode(text, add_special_tokens=False)
        assert llm.detokenize([spaces, *ids]) == theirs.decode([spaces, *ids]) == "   " + text
        assert stored.token_to_id("</s>") not in variant_of(llm).tokenizer.end_ids
        bound = StructuredOutputsParams(regex="a {1,6}b")
        params = SamplingParams(temperature=0, logit_bias={spaces: 100}, structured_outputs=bound)
        assert llm.generate("Hi", params)[0].outputs[0].token_ids.count(spaces) == 2
