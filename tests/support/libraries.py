"""bitsandbytes, and PEFT, which imports it. On some CPUs that would ask the hub for a binary."""

import sys

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)
    import bitsandbytes.functional as bnb

import peft

__all__ = ["bnb", "peft"]
