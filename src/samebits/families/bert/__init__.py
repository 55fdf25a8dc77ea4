"""BERT, and the encoders that differ from it in little but names."""

from dataclasses import replace

from samebits.checkpoint.config import Config
from samebits.families.bert.text import Bert, DistilBert, MpNet, Roberta
from samebits.families.bert.vocabulary import word_piece_tokenizer
from samebits.families.family import Architecture, Family


def _after_padding(config: Config) -> int:
    return config.size("max_position_embeddings") - config.integer("pad_token_id", 1) - 1


_BERT = Architecture(Bert, is_encoder=True, older_tokenizer=word_piece_tokenizer)
_ROBERTA = Architecture(Roberta, is_encoder=True, context=_after_padding)

FAMILY = Family(
    architectures={
        "bert": _BERT,
        "distilbert": replace(_BERT, load=DistilBert),
        "roberta": _ROBERTA,
        "xlm-roberta": _ROBERTA,
        "mpnet": replace(_ROBERTA, load=MpNet),
    }
)
