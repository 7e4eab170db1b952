import time


def eventually(check, seconds=20):
    """Return what a function returns, as soon as that is true."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, f"{check} never became true"
        time.sleep(0.01)
    return found
