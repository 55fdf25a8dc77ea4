"""`get_tokenizer()` against transformers'."""

import pytest
from transformers import AutoTokenizer

from samebits import InvalidRequestError
from tests.support.pictures import user

TEXT = "The café <|eot_id|><|im_end|> is blue ."
CHAT = [user("Hi"), {"role": "assistant", "content": "A red"}]
TEMPLATE = "{{ bos_token }}{{ mood }} {{ messages[0].content }}"
CALLS = [
    lambda t: (t.bos_token, t.eos_token, t.bos_token_id, t.eos_token_id),
    lambda t: (len(t), t.vocab_size, t.get_vocab(), t.chat_template),
    lambda t: (t.encode(TEXT), t.encode(TEXT, add_special_tokens=False), t.tokenize(TEXT)),
    lambda t: t.encode(TEXT, truncation=True, max_length=4),
    lambda t: (t(TEXT).input_ids, t([TEXT, "a"])["input_ids"], t([TEXT, "a"]).attention_mask),
    lambda t: (t.decode(t.encode(TEXT)), t.decode(70), t.decode([])),
    lambda t: t.batch_decode([t.encode(TEXT), [70]], skip_special_tokens=True),
    lambda t: (t.convert_ids_to_tokens([70, 71]), t.convert_tokens_to_ids([t.eos_token, "a"])),
    lambda t: t.apply_chat_template(CHAT, tokenize=False),
    lambda t: t.apply_chat_template(CHAT, tokenize=False, continue_final_message=True),
    lambda t: t.apply_chat_template([CHAT, CHAT[:1]], tokenize=False, add_generation_prompt=True),
    lambda t: t.apply_chat_template(CHAT, return_dict=False),
    lambda t: t.apply_chat_template(CHAT, return_dict=True)["input_ids"],
    lambda t: t.apply_chat_template(CHAT, tokenize=False, chat_template=TEMPLATE, mood="calm"),
]


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_it_answers_as_transformers_does(tiny, llms, name):
    ours, theirs = llms(name).get_tokenizer(), AutoTokenizer.from_pretrained(tiny(name))
    for call in CALLS:
        assert call(ours) == call(theirs)


def test_an_assigned_template_is_used_and_tensors_are_refused(llms, monkeypatch):
    tokenizer = llms("llama").get_tokenizer()
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[0].content }}!")
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "Hi!"
    for call in (tokenizer, tokenizer.apply_chat_template):
        with pytest.raises(InvalidRequestError, match="come as lists"):
            call("Hi", return_tensors="pt")
