"""Runs in every Python that a test starts, to tell the test of cudaviz's internal errors."""

import json
import logging
import os

LOG_VARIABLE = "CUDAVIZ_TESTS_ERROR_LOG"


def tell_the_test(record):
    with open(os.environ[LOG_VARIABLE], "a") as log:
        log.write(json.dumps(f"Process {os.getpid()}: {record.getMessage()}") + "\n")
    return True


logger = logging.getLogger("cudaviz")
# A failure that repeats is logged at this level.
logger.setLevel(logging.DEBUG)
# A handler would keep the warning from stderr, where a user sees it. A filter changes nothing.
# Under xdist this file runs twice in one process.
if tell_the_test.__name__ not in [getattr(each, "__name__", None) for each in logger.filters]:
    logger.addFilter(tell_the_test)
