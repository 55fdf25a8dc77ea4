"""ik_llama.cpp as a peer, from a folder of its programs that were compiled for this machine."""

import itertools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from samebits.util.user_cache import cache_folder

LOGS = cache_folder("benchmarks")  # its programs write a log wherever they run


@dataclass(frozen=True)
class Setting:
    flash_attention: str
    repacks: bool

    def __str__(self) -> str:
        return f"flash attention {self.flash_attention}{', -rtr' * self.repacks}"


SETTINGS = [Setting(*pair) for pair in itertools.product(["on", "off"], [True, False])]


def run(
    programs: Path,
    model: Path,
    setting: Setting,
    threads: int,
    requests: int,
    prompt: int,
    new: int,
) -> float:
    """Seconds to produce `new` tokens for each request. The prompt's pass yields the first."""
    flags = {"-m": model, "-t": threads, "-fa": setting.flash_attention}
    flags |= {"-c": requests * (prompt + new), "-npl": requests, "-npp": prompt, "-ntg": new - 1}
    words = [*itertools.chain(*flags.items()), *["-rtr"] * setting.repacks]
    command = [programs.resolve() / "llama-batched-bench", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = subprocess.run(command, cwd=LOGS, text=True, **pipes)
    if row := re.search(rf"^\| +{prompt} \|.*", output.stdout, re.MULTILINE):
        return float(row[0].split("|")[-3])
    raise RuntimeError(f"llama-batched-bench printed no result:\n{output.stdout[-2000:]}")
