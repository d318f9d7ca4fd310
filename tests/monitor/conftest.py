import pytest
from playwright.sync_api import expect

from tests.monitor.browser import chromium

expect.set_options(timeout=30_000)

# Tests stop the service under the page. Chromium's word for that depends on how far a request had come.
CONNECTION_ERRORS = (
    "net::ERR_CONNECTION",
    "net::ERR_EMPTY_RESPONSE",
    "net::ERR_SOCKET",
    "net::ERR_CONTENT_LENGTH",
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: errors.append(line.text))
        yield page
    assert [text for text in errors if not any(each in text for each in CONNECTION_ERRORS)] == []
