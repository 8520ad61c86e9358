import pytest

import dlmsteer
from dlmsteer.serving.catalogue import Catalogue
from dlmsteer.serving.service import Service
from tests import tiny


@pytest.fixture(scope="session")
def service_for(load_tiny):
    """service_for(kind) offers the attributes mood and toxicity on a tiny model."""

    def make(kind, **options):
        model = load_tiny(kind)
        attributes = {
            name: dlmsteer.fit({good: tiny.GOOD * 20, bad: tiny.BAD * 20}, model)
            for name, good, bad in [("mood", "positive", "negative"), ("toxicity", "non-toxic", "toxic")]
        }
        return Service(model, Catalogue(attributes, **options))

    return make
