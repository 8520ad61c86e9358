import pytest

import dlmsteer
from tests.tiny import BAD, GOOD


@pytest.fixture(scope="session")
def tone(model):
    return dlmsteer.fit({"kind": GOOD * 400, "harsh": BAD * 400}, model, min_docs=1)


@pytest.fixture
def rewrite(model, chat):
    """rewrite(text, *drafts) rewrites toward a style in words, with the scripted drafter and reader."""

    def run(text, *drafts, **options):
        chat.drafts = drafts or chat.drafts
        return model.rewrite(
            text, **{"style": "kind", "drafter": chat.name, "reader": chat.name, "trace": True} | options
        )[0]

    return run
