import logging

import pytest


@pytest.fixture(autouse=True)
def default_logger():
    """Reset the logger after each test: an in-process command disables propagation, which `caplog` needs."""
    logger = logging.getLogger("cofit")
    yield
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
