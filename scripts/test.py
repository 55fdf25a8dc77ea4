"""Install samebits and its test tools into .venv-dev, then run pytest with any arguments given."""

import sys

from bootstrap import environment, run

run([str(environment(".venv-dev", "[dev]")), "-m", "pytest", *sys.argv[1:]])
