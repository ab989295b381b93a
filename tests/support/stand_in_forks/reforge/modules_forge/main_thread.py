from contextlib import suppress


def run_and_wait_result(func, *args):
    with suppress(Exception):
        return func(*args)
