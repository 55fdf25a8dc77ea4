"""Install samebits and its test tools into .venv-dev, then run pytest with any arguments given."""

import os
import sys

from bootstrap import environment, run

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads would fight pytest's workers
in_parallel = ["--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]
run([str(environment(".venv-dev", "[dev]")), "-m", "pytest", *in_parallel, *sys.argv[1:]])
