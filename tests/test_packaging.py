import tomllib
from pathlib import Path

from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
WHOLE, CLIENT = (
    tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
    for folder in (ROOT, ROOT / "client")
)


def test_the_client_needs_a_subset_of_what_the_whole_needs():
    assert set(CLIENT["dependencies"]) < set(WHOLE["dependencies"])
    assert not [x for x in CLIENT["dependencies"] if x.startswith(("fastapi", "scipy", "torch"))]


def test_both_distributions_give_the_same_command_on_the_same_pythons():
    for field in ("scripts", "requires-python"):
        assert CLIENT[field] == WHOLE[field]


def test_importing_the_client_loads_nothing_that_a_program_may_never_use():
    loaded = set(run_python("import sys, opwire; print(*sys.modules)").split())
    slow = {"asyncio", "click", "httpx", "opt_einsum", "scipy", "torch", "tqdm", "websockets"}
    assert not loaded & slow
