"""Every family and task against sentence-transformers, and alone against in company."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from samebits import LLM
from samebits.families import ARCHITECTURES
from samebits.families.bert.text import BUCKET_STARTS
from samebits.util.portable_math import tanh_of_each
from tests.support.conformance import check_invariance
from tests.support.hub import MINILM, MPNET, RERANKER
from tests.support.readers import READERS, TEXTS, ask, edit, expected, random_passages, values
from tests.support.suites import slow_but

VARIED = ("bert-score", "mpnet-embed", "modernbert-embed", "qwen3-pooled", "gemma-embed")
LONG = "A text that goes on and on. " * 90


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_every_encoder_has_a_recipe():
    encoders = {name for name, each in ARCHITECTURES.items() if each.is_encoder}
    assert encoders <= {recipe.model_type for recipe in READERS.values()}


@pytest.mark.parametrize("name", READERS)
def test_values_are_those_of_sentence_transformers(llms, tiny, name):
    task, llm = READERS[name].task, llms(name, dtype="float32")
    # Under a template, special tokens stay text.
    texts = [text for text in [*TEXTS, LONG] if name != "qwen3-score" or "<" not in text]
    results = ask(llm, task, texts, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(values(results), expected(tiny(name), task, texts), atol=3e-5)
    assert np.ptp(values(results), axis=0).max() > 1e-3
    assert [bool(each.truncated_tokens) for each in results] == [text == LONG for text in texts]


@pytest.mark.parametrize("name", slow_but(READERS, VARIED))
@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}], ids=["auto", "int8"])
def test_digests_are_the_same_alone_and_in_any_company(tiny, name, settings):
    check_invariance(tiny(name), trials=6, make=random_passages, **settings)


@pytest.mark.parametrize("name", ["bert-embed", "modernbert-embed", "qwen3-embed", "gemma-embed"])
def test_int8_is_near(llms, tiny, name):
    found = values(llms(name, quantization="int8").embed(TEXTS))
    assert 0.99 < cosines(found, expected(tiny(name), "embed")).min() < 1 - 1e-6


@pytest.mark.parametrize(
    ("first", "second"), [(400, 400), (401, 400), (400, 30), (189, 400), (191, 192)]
)
def test_a_pair_is_cut_as_the_library_cuts_it(llms, tiny, first, second):
    query, text = "q" * first, "d" * second
    (result,) = llms("bert-score").score(query, text, truncate_prompt_tokens=-1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("bert-score"))
    assert result.prompt_token_ids == tokenizer(query, text, truncation=True).input_ids
    assert result.truncated_tokens == first + second + 3 - 384


def test_mpnets_buckets_are_those_of_transformers():
    distances = np.arange(600)
    bucket_of = transformers.models.mpnet.modeling_mpnet.MPNetEncoder.relative_position_bucket
    ours = np.searchsorted(BUCKET_STARTS, distances, "right") - 1
    assert ours.tolist() == bucket_of(torch.tensor(-distances)).tolist()


def test_tanh_is_correctly_rounded_nearly_everywhere():
    x = np.array([0, 1e-30, -1e-4, np.inf, -90, *np.linspace(-12, 12, 999)], np.float32)
    np.testing.assert_allclose(tanh_of_each(x), np.tanh(x.astype(np.float64)), rtol=1e-7)


def test_an_old_checkpoint_has_a_vocabulary_file_other_names_and_no_stages(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cafe", "red", "##s", ",", "東"]
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(pieces), num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    texts = ["The REDS, Café 東京 [MASK] what", ""]
    wanted = expected(tmp_path, "embed", texts)
    stored, file = load_file(tmp_path / "model.safetensors"), tmp_path / "older"
    renamed = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in stored.items()
    }
    save_file(renamed, file)
    file.replace(tmp_path / "model.safetensors")
    with LLM(tmp_path, device="cpu", dtype="float32") as llm:
        np.testing.assert_allclose(values(llm.embed(texts)), wanted, atol=1e-5)


def test_older_files_give_the_pooling_the_length_and_the_case(tiny, tmp_path):
    folder = shutil.copytree(tiny("bert-embed"), tmp_path / "model")
    flags = dict.fromkeys(["pooling_mode_mean_tokens", "pooling_mode_cls_token"], True)
    edit(folder, "1_Pooling/config.json", lambda _: flags | {"word_embedding_dimension": 48})
    edit(
        folder, "sentence_bert_config.json", lambda _: {"max_seq_length": 99, "do_lower_case": True}
    )
    with LLM(folder, device="cpu", dtype="float32") as llm:
        found = values(llm.embed(TEXTS, truncate_prompt_tokens=-1))
    np.testing.assert_allclose(found, expected(folder, "embed"), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, MPNET, RERANKER])
def test_real_weights(name):
    task = "score" if name == RERANKER else "embed"
    texts = [*TEXTS, "", "a", "Wie spät ist es in Zürich? [SEP] ΟΔΟΣ", "def f(x): return x", LONG]
    wanted = expected(name, task, texts)
    with LLM(name, device="cpu", dtype="float32") as llm:
        found = values(ask(llm, task, texts, truncate_prompt_tokens=-1))
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)
    with LLM(name, device="cpu", quantization="int8") as llm:
        results = ask(llm, task, texts, truncate_prompt_tokens=-1)
        assert [ask(llm, task, [text])[0] for text in texts[:3]] == results[:3]
    assert cosines(*np.atleast_2d(values(results), wanted)).min() >= 0.998
