"""The one way in which tests wait."""

import time


def wait_until(condition, timeout=120):
    """The first true value of `condition()`. Fails after *timeout* seconds."""
    deadline, pause = time.monotonic() + timeout, 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not come true within {timeout} s"
        time.sleep(pause)
        pause = min(pause * 1.25, 0.25)
    return result
