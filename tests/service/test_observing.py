"""The metrics, the overview and the status page."""

import re
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import opwire
from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile
from tests.helpers import eventually
from tests.service.browser import enter, text_of
from tests.test_docs import PAGES

MIB = 2**20


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A server on which alice holds 8 MiB and a published MiB, and bob 2 MiB."""
    state = tmp_path_factory.mktemp("state")
    tokens = {name: TenantsFile(state).add(name, quota=64 * MIB) for name in ("alice", "bob")}
    with (
        local_server(f"--state-dir={state}", "--memory-limit=1GiB") as server,
        opwire.connect(server.url, tokens["alice"]) as alice,
        opwire.connect(server.url, tokens["bob"]) as bob,
    ):
        opwire.publish("model", {"w": opwire.ones(MIB, dtype=opwire.int8, device=alice)})
        held = [opwire.lookup("model", device=alice) for _ in range(2)]
        held.append(opwire.sinh(opwire.sinh(opwire.ones((1024, 1024), device=alice))))
        held.append(opwire.cosh(opwire.ones((512, 512), device=bob)))
        for context in (alice, bob):
            context.synchronize()
        tokens["operator"] = server.token

        def get(path, viewer=None, **headers):
            if viewer:
                headers["authorization"] = f"Bearer {tokens[viewer]}"
            return httpx.get(server.url + path, headers=headers, trust_env=False)

        secrets = [*tokens.values(), alice.transport.info.id, bob.transport.info.id]
        yield SimpleNamespace(url=server.url, tokens=tokens, get=get, bob=bob, secrets=secrets)


def scrape(shared, viewer):
    families = text_string_to_metric_families(shared.get("/metrics", viewer).text)
    return {
        (x.name, *(x.labels[key] for key in ("tenant", "op") if key in x.labels)): x.value
        for family in families
        for x in family.samples
    }


@pytest.mark.parametrize("path", ["/metrics", "/v1/overview"])
def test_figures_need_a_token_and_give_no_secret_away(shared, path):
    assert shared.get(path).status_code == 401
    whole, own = shared.get(path, "operator").text, shared.get(path, "bob").text
    assert "alice" in whole and "sinh" in whole
    assert "bob" in own
    assert not re.search("alice|sinh|opwire_server|process_", own)
    assert not [secret for secret in shared.secrets if secret in whole + own]


def test_metrics_follow_the_work(shared):
    before = scrape(shared, "operator")
    assert before["opwire_allocated_bytes", "alice"] == 9 * MIB
    assert before["opwire_limit_bytes", "alice"] == 64 * MIB
    assert before["opwire_contexts", "alice"] == 1
    assert before["opwire_handles", "alice"] == 3
    assert before["opwire_operator_calls_total", "alice", "sinh"] == 2
    assert before["opwire_operator_seconds_total", "alice", "sinh"] > 0
    assert before[("opwire_server_allocated_bytes",)] == 11 * MIB
    opwire.cosh(opwire.ones(3, device=shared.bob)).numpy()
    shared.bob.synchronize()
    calls = ("opwire_operator_calls_total", "bob", "cosh")
    assert scrape(shared, "bob")[calls] == before[calls] + 1


def test_openmetrics_is_served_when_asked_for(shared):
    answer = shared.get("/metrics", "bob", accept="application/openmetrics-text; version=1.0.0")
    assert answer.text.endswith("# EOF\n")


def test_every_metric_is_described(shared):
    for name, *_ in scrape(shared, "operator"):
        assert name.startswith("process_") or f"`{name}`" in PAGES["operating.md"]


def test_the_overview_lists_the_largest_first_and_a_published_tensor_once(shared):
    overview = shared.get("/v1/overview", "operator").json()
    assert [x["name"] for x in overview["tenants"]] == ["alice", "bob", "operator"]
    assert [(x["tenant"], x["buffers"]) for x in overview["contexts"]] == [("alice", 3), ("bob", 1)]
    assert [(x["dtype"], x["shape"], x["published"]) for x in overview["tensors"]] == [
        ("float64", [1024, 1024], False),
        ("float64", [512, 512], False),
        ("int8", [MIB], True),
    ]


def test_the_largest_are_found_among_many(shared):
    with opwire.connect(shared.url, shared.tokens["operator"]) as context:
        held = [opwire.ones(1 + n * 1237 % 3000, dtype=opwire.int8) for n in range(3000)]
        allocated = context.memory_stats()["allocated_bytes"]
        overview = shared.get("/v1/overview", "operator").json()
    (row,) = (x for x in overview["contexts"] if x["tenant"] == "operator")
    assert (row["buffers"], row["allocated_bytes"]) == (len(held), allocated)
    assert [x["nbytes"] for x in overview["tensors"][3:]] == list(range(3000, 2983, -1))


def test_the_page_is_public_and_self_contained(shared):
    page = shared.get("/")
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert "unsafe" not in page.headers["content-security-policy"]
    assert not re.search("alice|https?://", page.text)


def test_the_page_shows_the_figures(shared, browser, tmp_path):
    browser.set_window_size(1280, 900)
    enter(browser, shared.url, shared.tokens["operator"])
    assert re.search(r"alice\s+9\.0 MiB .* 64\.0 MiB 1 ", text_of(browser, "tenants"))
    assert "float64 [1024, 1024] 8.0 MiB" in text_of(browser, "tensors")
    assert shared.bob.transport.info.id[:6] in text_of(browser, "contexts")

    def shows_a_rate():
        opwire.sin(opwire.ones(3, device=shared.bob)).numpy()
        return re.search(r"^sin [1-9]", text_of(browser, "operators"), re.MULTILINE)

    eventually(shows_a_rate)
    shared.bob.synchronize()
    browser.save_screenshot(tmp_path / "status.png")
    assert not [x for x in shared.secrets if x in browser.page_source + browser.current_url]
    assert browser.get_log("browser") == []
    browser.find_element("id", "forget").click()
    assert "alice" not in browser.page_source


def test_the_page_asks_again_after_a_wrong_token(shared, browser):
    enter(browser, shared.url, "wrong")
    assert "wrong or revoked" in text_of(browser, "problem")
    assert browser.find_element("id", "token").is_displayed()
    browser.get_log("browser")  # has the 401


def test_names_on_the_page_stay_text(shared, browser):
    # No real tenant can have such a name, so it is handed to the page's own function.
    name, overview = "<b id=injected>x</b>", shared.get("/v1/overview", "operator").json()
    overview["status"]["tenant"] = overview["tenants"][0]["name"] = name
    browser.get(shared.url)
    browser.execute_script("show(arguments[0], null)", overview)
    assert name in text_of(browser, "tenants") and name in text_of(browser, "summary")
    assert not browser.find_elements("id", "injected")
