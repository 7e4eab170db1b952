import logging

import pytest


@pytest.fixture
def quiet():
    """Thousands of crashes log thousands of warnings, and each would keep its traceback alive."""
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)
