"""Seconds to the first token after an image, beside llama.cpp, on the same SmolVLM files.

    python -m benchmarks.first_token [--types f16,q8_0] [--rounds 3]

llama.cpp's converter makes the model and its mmproj. Its time runs from when it starts to encode,
so it is not charged for reading and resizing the picture. Neither is charged for loading.
"""

import argparse
import functools
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks import llama_cpp
from benchmarks.common import SMOLVLM, alternate
from benchmarks.quantised import report
from benchmarks.workloads import fixed, folder
from samebits import LLM
from samebits.util import machine
from samebits.util.user_cache import cache_folder

_QUESTION = "What is this?"
_SIZE, _PIECES = (1024, 256), 5  # four tiles and a thumbnail


def converted(kind: str, *options: str) -> Path:
    file = cache_folder("benchmarks") / f"SmolVLM-{'-'.join([kind, *options])}.gguf"
    if not file.exists():
        llama_cpp.convert(folder(SMOLVLM), file, kind, *options)
    return file


def ours(model: Path, mmproj: Path, picture: Path) -> float:
    parts = [{"type": "image", "image": str(picture)}, {"type": "text", "text": _QUESTION}]
    with LLM(model, device="cpu", mmproj=mmproj) as llm:  # a new one, which has nothing cached
        start = time.perf_counter()
        (result,) = llm.chat([{"role": "user", "content": parts}], fixed(1))
        assert len(result.prompt_token_ids) // 64 == _PIECES
        return time.perf_counter() - start


def theirs(model: Path, mmproj: Path, picture: Path, flash_attention: str) -> float:
    flags = ["-m", model, "--mmproj", mmproj, "--image", picture, "-p", _QUESTION, "-n", 1]
    flags += ["-t", machine.usable_cores(), "-fa", flash_attention, "-c", 1024, "-lv", 4]
    command = map(str, [llama_cpp.program("llama-mtmd-cli"), *flags])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(command), text=True, **pipes) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout]
    starts = [at for at, line in lines if "encoding mtmd batch" in line]
    ends = [at for at, line in lines if "prompt eval time" in line]
    assert starts and sum("image decoded" in line for _, line in lines) == _PIECES, lines[-20:]
    return ends[0] - starts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", default="f16,q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        picture = Path(scratch, "picture.png")
        Image.effect_mandelbrot(_SIZE, (-2.2, -1.2, 1.0, 1.2), 60).convert("RGB").save(picture)
        for kind in arguments.types.split(","):
            files = converted(kind), converted(kind, "--mmproj"), picture
            peers = {
                f"llama.cpp, flash attention {each}": functools.partial(theirs, *files, each)
                for each in ("on", "off")
            }
            trials = alternate(peers | {"samebits": functools.partial(ours, *files)}, 1)
            best = min(peers, key=trials.__getitem__)
            contenders = {best: peers[best], "samebits": functools.partial(ours, *files)}
            report(f"SmolVLM, {kind}", alternate(contenders, arguments.rounds))


if __name__ == "__main__":
    main()
