"""The suites for a device, run with the real kernels on host memory.

TRITON_INTERPRET must be set before Triton is imported, so each suite has a process of its own. To
work on one: TRITON_INTERPRET=1 pytest tests/cuda/kernels_on_device.py
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITES = ["kernels_on_device.py", "models_on_device.py"]

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="Triton is made for Linux only"
)


def test_the_device_suites_pass(tmp_path):
    folder, logs = Path(__file__).parent, [tmp_path / f"{suite}.log" for suite in SUITES]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        runs = []
        for suite, log in zip(SUITES, logs, strict=True):
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", folder / suite]
            output = stack.enter_context(log.open("wb"))
            runs.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            stack.callback(runs[-1].kill)
        failed = [log for run, log in zip(runs, logs, strict=True) if run.wait()]
    assert not failed, "\n".join(log.read_text(encoding="utf-8") for log in failed)
