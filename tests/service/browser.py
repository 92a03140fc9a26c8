"""A real browser, for the tests of the pages."""

import os
import shutil

import pytest

from tests.helpers import eventually


@pytest.fixture(scope="session")
def browser():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not installed")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        *("headless", "disable-gpu", "disable-quic", "disable-dev-shm-usage", "disable-sync"),
        *("disable-background-networking", "disable-component-update", "no-proxy-server"),
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def text_of(browser, name):
    return browser.find_element("id", name).text


def enter(browser, url, token):
    browser.get(url)
    browser.find_element("id", "token").send_keys(token + "\n")
    eventually(lambda: text_of(browser, "summary") or text_of(browser, "problem"))
