"""llama.cpp's converter, for a checkpoint whose byte-level vocabulary it cannot recognise.

python -m benchmarks.made_up_vocabulary CONVERTER ARGUMENT ...
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path


def convert(script: str, *arguments: str) -> None:
    sys.path.insert(0, str(Path(script).parent))
    converter = runpy.run_path(script)
    text_model = sys.modules["conversion.base"].TextModel
    text_model.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
    text_model._set_vocab_sentencepiece = text_model._set_vocab_gpt2
    import_module("conversion.gemma").Gemma4Model.set_vocab = text_model._set_vocab_gpt2
    sys.argv = [script, *arguments]
    converter["main"]()


if __name__ == "__main__":
    convert(*sys.argv[1:])
