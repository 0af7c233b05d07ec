import pytest

import hexp
from tests.analysis.corpus import GOLD_LABELS, TEXTS, build_model


@pytest.fixture(scope="package")
def run():
    return hexp.explain_many(build_model(webform_weight=-5), TEXTS, labels=GOLD_LABELS)
