"""Install samebits into .venv, then answer a mixed batch on a real model."""

from bootstrap import environment, run

run([str(environment(".venv")), "examples/mixed_batch.py"])
