"""Many checkpoints have only a vocab.txt, with one piece of a word on each line."""

import json

from samebits.checkpoint.source import Source


def word_piece_tokenizer(source: Source) -> str | None:
    """The tokenizer.json that transformers would make."""
    settings = source.read_json("tokenizer_config.json")
    kind = settings.get("tokenizer_class") or "BertTokenizer"
    is_plain = kind.removeprefix("Distil").removesuffix("Fast") == "BertTokenizer"
    if not (is_plain and source.obtain("vocab.txt")):
        return None
    pieces = (source.read_text("vocab.txt") or "").removesuffix("\n").split("\n")
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= ids.keys():
        return None
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = [text for text in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if text in ids]
    definition = {
        "added_tokens": [{"id": ids[t], "content": t, "special": True, **plain} for t in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    return json.dumps(definition)
