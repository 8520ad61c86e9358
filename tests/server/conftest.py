import pytest

import dlmsteer
from dlmsteer.server.service import Catalogue, Service
from tests import tiny


@pytest.fixture(scope="session")
def service_for(load_tiny):
    """service_for(kind) offers the attributes mood and toxicity on a tiny model."""

    def make(kind, **options):
        model = load_tiny(kind)
        attributes = {
            name: dlmsteer.fit({good: tiny.GOOD * 20, bad: tiny.BAD * 20}, model, min_docs=1)
            for name, good, bad in [("mood", "positive", "negative"), ("toxicity", "non-toxic", "toxic")]
        }
        return Service(model, Catalogue(attributes, **options))

    return make


@pytest.fixture
def open_page(browser):
    """open_page(address) opens the playground as a new visitor, at a tab. No script or file may fail."""
    contexts, faults = [], []

    def open_at(address, size=(1200, 800), tab="Rewrite"):
        viewport = dict(zip(("width", "height"), size, strict=True))
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], viewport=viewport))
        page = contexts[-1].new_page()
        page.on("response", lambda reply: reply.status in (403, 404, 500) and faults.append(reply.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(address)
        if tab:
            page.get_by_role("tab", name=tab).click()
        return page

    yield open_at
    for context in contexts:
        context.close()
    assert not faults
