"""The documentation's examples run, and its tables are complete."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opwire
from opwire.array_api.catalog import served_functions
from opwire.wire import messages
from opwire_service.api import codec, connections
from opwire_service.settings import ServerSettings

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {x.name: x.read_text("utf-8") for x in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))}
DEFAULT_URL = "http://127.0.0.1:8470"

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CURL_AND_ANSWER = re.compile(r"```sh\n(curl [^`]*)```\s*```json\n([^`]*)```")


@pytest.fixture
def run(server, tmp_path):
    """Runs a command as a reader would, with the tests' server in place of the default one."""
    env = {
        **os.environ,
        "OPWIRE_URL": server.url,
        "OPWIRE_TOKEN": server.token,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "no_proxy": "127.0.0.1",
    }

    def run(*command):
        command = [str(word).replace(DEFAULT_URL, server.url) for word in command]
        result = subprocess.run(
            command, env=env, cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def program(page):
    """The page's Python blocks, each on the lines that it has there."""
    source = ""
    for block in PYTHON_BLOCK.finditer(page):
        source += "\n" * (page.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    return source


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if program(page)])
def test_python_examples(run, name):
    source = program(PAGES[name])
    if name == "protocol.md":
        source += "import sys; assert 'opwire' not in sys.modules"
    run(sys.executable, "-Werror", "-c", source)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "\ncurl " in page])
def test_curl_examples(run, name):
    examples = CURL_AND_ANSWER.findall(PAGES[name])
    assert len(examples) == PAGES[name].count("\ncurl "), "each needs a json block with its answer"
    for command, answer in examples:
        assert json.loads(run("sh", "-c", command)) == json.loads(answer)


def test_reference_is_current(run, tmp_path):
    run(sys.executable, DOCS / "generate.py", tmp_path)
    written, kept = (
        {path.name: path.read_text("utf-8") for path in folder.glob("*.md")}
        for folder in (tmp_path, DOCS / "reference")
    )
    stale = [name for name in written | kept if written.get(name) != kept.get(name)]
    assert not stale, "run `python docs/generate.py`"


def test_reference_marks_what_is_not_served(run, tmp_path):
    run(sys.executable, DOCS / "generate.py", tmp_path)
    text = "".join(path.read_text("utf-8") for path in tmp_path.glob("*.md"))
    marked = set(re.findall(r"(?m)^`([\w.]+)\(.*\)` \(Python only\)$", text))
    assert marked >= {"grad", "custom_vjp", "publish", "aclnn.aclnnAddr", "aclnn.rt.malloc"}
    assert marked.isdisjoint(served_functions())


def test_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*\]\(docs/([\w-]+\.md)\)", PAGES["README.md"], re.MULTILINE))
    assert listed >= PAGES.keys() - {"README.md"}


def test_every_setting_is_described():
    for name in ServerSettings.model_fields:
        assert f"| `OPWIRE_{name.upper()}` |" in PAGES["operating.md"]


@pytest.mark.parametrize(
    ("what", "most"),
    [
        ("a batch or other message", f"{messages.MAX_MESSAGE_BYTES // 2**20} MiB"),
        ("instructions in a batch", f"{messages.MAX_INSTRUCTIONS:,}"),
        ("operands in a batch", f"{messages.MAX_OPERANDS:,}"),
        ("reads, frees", f"{messages.MAX_TENSORS:,}"),
        ("a signature", f"{messages.MAX_SIGNATURE_BYTES // 2**20} MiB"),
        ("unfinished batches", f"{messages.MAX_UNFINISHED_BATCHES:,}"),
        ("a pause in", f"{codec.STALL_SECONDS:g} seconds"),
        ("connections to", f"{connections.MAX_CONNECTIONS:,}"),
    ],
)
def test_limits_are_those_of_the_code(what, most):
    assert re.search(rf"^\| {what}[^|]*\| {most}\b", PAGES["operating.md"], re.MULTILINE)


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text("utf-8"))


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    broken = []
    for page in (*ROOT.glob("*.md"), *DOCS.rglob("*.md")):
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_every_route_and_error_is_described(http):
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert f"`{method.upper()} {path}`" in PAGES["protocol.md"]
    for error in opwire.OpwireError.__subclasses__():
        assert f"| `{error.__name__}` |" in PAGES["client.md"]
        assert f"| `{error.code}` | {error.status} |" in PAGES["protocol.md"]
