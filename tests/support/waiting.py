"""Waiting for work in the background. The limit only ends a test that would hang."""

import time

import pytest


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail("What the test waits for never happened.")
        time.sleep(0.005)
    return result
