"""The real Codex CLI and Claude Code, set up as docs/clients.md says.

Each gets an empty home, and no environment but this server's address. A tiny model is made to ask
for a command, whose output must then stand in its next prompt. To install them:

    npm install --prefix .venv-agents @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from samebits import LLM
from tests.server.running import PATIENCE, running
from tests.support.checkpoints import make_checkpoint

PROGRAMS = Path(__file__).resolve().parents[2] / ".venv-agents" / "node_modules" / ".bin"
CONTEXT = 131_072  # their instructions are long, and a tiny vocabulary's tokens are short
NOTE = "the key is under the mat"
CODEX_CONFIG = """
model = "org/tiny"
model_provider = "samebits"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.samebits]
name = "samebits"
base_url = "{url}/v1"
env_key = "SAMEBITS_API_KEY"
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    # Every layer slides, which makes long prompts cheap.
    make_checkpoint("qwen2", folder, max_position_embeddings=CONTEXT, max_window_layers=0)
    with (
        LLM(folder, device="cpu", max_model_len=CONTEXT) as llm,
        running(llm, served_model_name="org/tiny", api_key="sesame") as started,
    ):
        yield started


def program(name):
    if not (PROGRAMS / name).exists():
        pytest.skip(f"needs {name} in {PROGRAMS}")
    return PROGRAMS / name


def run(home, *command, **environment):
    (work := home / "work").mkdir()
    (work / "note.txt").write_text(NOTE)
    environment |= {"PATH": os.environ["PATH"], "HOME": str(home)}
    done = subprocess.run(
        command,
        cwd=work,
        env=environment,
        input="",
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_codex(server, script, tmp_path):
    (tmp_path / ".codex").mkdir()
    config = CODEX_CONFIG.format(url=server.url, context=CONTEXT)
    (tmp_path / ".codex" / "config.toml").write_text(config)
    prompts = script(calling("exec_command", cmd="cat note.txt", login=False), "Under the mat.")
    command = (program("codex"), "exec", "--skip-git-repo-check", "Where is the key?")
    assert run(tmp_path, *command, SAMEBITS_API_KEY="sesame").strip() == "Under the mat."
    assert [NOTE in prompt for prompt in prompts] == [False, True]


def test_claude_code(server, script, tmp_path):
    prompts = script(
        calling("ToolSearch", query="select:NotebookEdit"),
        calling("Bash", command="cat note.txt"),
        "Under the mat.",
    )
    output = run(
        tmp_path,
        *(program("claude"), "Where is the key?", "--print", "--output-format", "json"),
        ANTHROPIC_BASE_URL=server.url,
        ANTHROPIC_API_KEY="sesame",
        ANTHROPIC_MODEL=server.model,
        ANTHROPIC_DEFAULT_HAIKU_MODEL=server.model,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )
    result = json.loads(output)
    assert result["result"] == "Under the mat." and result["usage"]["cache_read_input_tokens"]
    assert [NOTE in prompt for prompt in prompts] == [False, False, True]
    assert ['"name": "NotebookEdit"' in prompt for prompt in prompts] == [False, True, True]
    assert not any("billing-header" in prompt for prompt in prompts)
