"""The pages in a real browser, while the server works, hangs, drains, stops and starts again."""

import re
import signal
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import opwire
from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile
from tests.helpers import eventually, http_client
from tests.service.browser import enter, text_of
from tests.service.busy import start_endless

LONG_NAME = "a-tenant-whose-name-is-long-" + "x" * 30


@pytest.fixture(scope="module")
def site(private_environment, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    token = TenantsFile(state).add(LONG_NAME)
    with local_server(f"--state-dir={state}") as server:
        yield server, token


def is_dimmed(browser):
    return float(browser.find_element("id", "figures").value_of_css_property("opacity")) < 1


def age(browser):
    return int(re.fullmatch(r"Updated (\d+) s ago", text_of(browser, "age"))[1])


def test_a_hung_drained_stopped_and_restarted_server(browser):
    with ExitStack() as running:
        server = running.enter_context(local_server("--drain=60"))
        enter(browser, server.url, server.token)
        assert not (is_dimmed(browser) or text_of(browser, "notices"))

        server.process.send_signal(signal.SIGSTOP)
        try:
            eventually(
                lambda: "not answering. These figures are old" in text_of(browser, "problem")
            )
            assert is_dimmed(browser)
            # Well before the request gives up.
            assert 2 <= age(browser) < browser.execute_script("return TIMEOUT_MS / 1000")
        finally:
            server.process.send_signal(signal.SIGCONT)
        eventually(lambda: not text_of(browser, "problem"))
        assert not (is_dimmed(browser) or text_of(browser, "restart"))

        with http_client(server) as http:
            context = http.post("/v1/contexts").json()["id"]
            http.put("/v1/drain")
            eventually(lambda: "is draining" in text_of(browser, "state"))
            server.process.terminate()

            def says_stopping():
                http.get(f"/v1/contexts/{context}")  # a context in use keeps it from exiting
                return "is stopping" in text_of(browser, "state")

            eventually(says_stopping)
        server.process.kill()
        server.process.wait()
        eventually(lambda: "cannot be reached. These figures" in text_of(browser, "problem"))
        assert is_dimmed(browser) and context[:6] in text_of(browser, "contexts")
        before = age(browser)
        eventually(lambda: age(browser) > before)

        port, env = f"--port={urlsplit(server.url).port}", {"OPWIRE_TOKEN": server.token}
        running.enter_context(local_server(port, env=env))
        eventually(lambda: "restarted at" in text_of(browser, "restart"))
        assert not (is_dimmed(browser) or text_of(browser, "problem") or text_of(browser, "state"))
        assert text_of(browser, "contexts") == "None"
    browser.get("about:blank")
    assert not [x for x in browser.get_log("browser") if x["source"] != "network"]


def cut_off(browser):
    """The text that lies outside the window, or does not fit its box."""
    return browser.execute_script("""
        return [...document.querySelectorAll("td, p, pre, dt, dd, button, input")]
          .filter((x) => x.getBoundingClientRect().right > document.documentElement.clientWidth
            || x.scrollWidth > x.clientWidth + 1)
          .map((x) => x.outerHTML)""")


@pytest.fixture
def phone(browser):
    metrics = {"width": 360, "height": 1600, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    yield browser
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_running_operator_is_shown_and_closed_from_a_phone(site, phone, tmp_path):
    server, token = site
    with opwire.connect(server.url, token) as context, http_client(server) as http:
        result, label = start_endless(context), context.transport.info.id[:6]
        eventually(lambda: http.get("/v1/overview").json()["running"])
        enter(phone, server.url, server.token)
        assert re.match(rf"{LONG_NAME}\s+{label}\s+\w*prod", text_of(phone, "running"))

        def busy():
            found = re.search(r"prod\w*\s+\S+\s+([\d.]+)%", text_of(phone, "operators"))
            return found and float(found[1])

        eventually(busy)
        assert 90 < busy() < 110
        assert cut_off(phone) == []
        phone.save_screenshot(tmp_path / "phone.png")
        # In one step, since the table is made afresh every two seconds.
        phone.execute_script("setTimeout(() => document.querySelector('#running button').click())")
        alerts = pytest.importorskip("selenium.webdriver.support.expected_conditions")
        eventually(lambda: alerts.alert_is_present()(phone))
        assert f"{label} of {LONG_NAME}" in phone.switch_to.alert.text
        phone.switch_to.alert.accept()
        with pytest.raises(opwire.ContextLostError, match="operator closed it"):
            result.item()
        eventually(lambda: text_of(phone, "running") == "None")
        assert busy() < 110 and "is closed" in text_of(phone, "closed")


def test_a_token_may_come_in_curly_quotes(site, browser):
    server, token = site
    enter(browser, server.url, f" “{token}”\u200b")
    assert f"Seen as {LONG_NAME}" in text_of(browser, "summary")
    enter(browser, server.url, f"{token[:9]}’{token[9:]}")
    assert "No token has the character “’”" in text_of(browser, "problem")
    assert browser.find_element("id", "token").is_displayed()
    assert browser.get_log("browser") == []


def test_a_newcomer_finds_a_call_to_copy(site, phone, tmp_path):
    server, _ = site
    phone.get(server.url)
    phone.find_element("partial link text", "API").click()
    phone.find_element("css selector", ".copy button").click()
    search = phone.find_element("id", "filter")
    assert cut_off(phone) == []
    phone.save_screenshot(tmp_path / "docs.png")
    search.send_keys("\ue009v")  # Ctrl-V
    assert search.get_attribute("value").startswith(f'curl -sS "{server.url}/v1/ops/matmul"')
    search.clear()
    search.send_keys("NN.log_softmax")
    assert text_of(phone, "listed").startswith("nn.log_softmax(")
    assert phone.get_log("browser") == []
