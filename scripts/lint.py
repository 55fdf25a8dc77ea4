"""Install the test tools into .venv-dev, then check style and types."""

from bootstrap import environment, run

python = str(environment(".venv-dev", "[dev]"))
for tool in ("ruff check .", "ruff format --check .", "mypy"):
    run([python, "-m", *tool.split()])
