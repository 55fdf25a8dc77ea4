import json
import os
import subprocess
import sys

import numpy as np
import pytest

from samebits.audit import known_answers, quantised_answers
from samebits.checkpoint.fingerprint import NUMERICS_VERSION
from samebits.device.cpu.target import FEATURES, IS_X86
from samebits.families.llama4 import tiny as tiny_model

_AGAIN = (
    "If bits were meant to change, raise NUMERICS_VERSION and run python -m tests.released.record"
)
_HASWELL = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+popcnt,+sse4.1,+sse4.2"
_SKYLAKE = ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"


def test_this_machine_gives_the_recorded_digests():
    assert json.loads(known_answers.FILE.read_bytes())["numerics_version"] == NUMERICS_VERSION, (
        _AGAIN
    )
    assert known_answers.compute() == known_answers.RECORDED, _AGAIN


@pytest.mark.skipif(not IS_X86, reason="AVX2 code runs only on x86")
@pytest.mark.slow
def test_kernels_compiled_for_avx2_give_the_recorded_digests():
    script = """
import sys
from samebits.audit import known_answers
from samebits.device.cpu import target

assert target.PANEL == 16 and "avx512f" not in target.FEATURES
known_answers.main()
assert "torch" not in sys.modules
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": _HASWELL}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == known_answers.RECORDED


@pytest.mark.slow
def test_quantised_weights_give_the_recorded_digests(capsys):
    quantised_answers.main([])
    assert len(set(capsys.readouterr().out.split())) == 2 * (len(quantised_answers.FORMATS) + 1)


@pytest.mark.parametrize(
    ("processor", "features", "needs", "cases"),
    [
        ("haswell", _HASWELL, "avx2", "Q8_0 Q4_1 Q5_0 IQ4_NL Q6_K NF4_bfloat16 IQ3_S int8"),
        ("skylake-avx512", _HASWELL + _SKYLAKE, "avx512bw", "Q8_0 Q4_1 Q5_0 IQ3_S"),
        ("alderlake", _HASWELL + ",+avxvnni", "avxvnni", "Q8_0 Q4_1 MXFP4"),
    ],
    ids=["AVX2", "AVX-512 without VNNI", "AVX2 with VNNI"],
)
@pytest.mark.slow
def test_so_do_the_other_ways_of_adding_byte_products(processor, features, needs, cases):
    """The cases have every width of code at which the instructions differ."""
    if needs not in FEATURES:
        pytest.skip(f"this processor lacks {needs}")
    command = [sys.executable, "-m", "samebits.audit.quantised_answers", *cases.split()]
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split()[::2] == cases.split()


def test_the_answers_are_neither_certain_nor_uniform_and_do_not_loop():
    answers = known_answers.answer()
    assert len(answers["scored"].prompt_logprobs) > 256
    for result in answers.values():
        (output,) = result.outputs
        assert -4 < output.cumulative_logprob / len(output.token_ids) < -1
        assert len(set(output.token_ids)) > len(output.token_ids) / 2


@pytest.mark.parametrize(
    ("tensor", "cases"),
    [
        ("vision_model.model.layers.0.self_attn.k_proj.weight", ["image"]),
        ("language_model.model.layers.0.self_attn.o_proj.weight", list(known_answers.RECORDED)),
    ],
)
def test_the_last_bit_of_one_weight_shows(tensor, cases, monkeypatch, capsys):
    save_file = tiny_model.save_file

    def save_with_a_flipped_bit(tensors, path):
        tensors[tensor].view(np.uint16)[0, 0] ^= 1
        save_file(tensors, path)

    monkeypatch.setattr(tiny_model, "save_file", save_with_a_flipped_bit)
    with pytest.raises(SystemExit, match=f"recorded digests: {', '.join(cases)}$"):
        known_answers.main()
    assert json.loads(capsys.readouterr().out).keys() == known_answers.RECORDED.keys()
