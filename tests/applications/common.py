"""What the Python programs share. REDIS_URL names the server."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

URL = os.environ["REDIS_URL"]
PATIENCE = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def rounds():
    """Numbers the rounds of jobs, and reports each, until a file named `stop` appears."""
    number = 0
    while number == 0 or not Path("stop").exists():
        yield number
        print("round done", flush=True)
        number += 1


@contextmanager
def worker(*arguments):
    """Runs `python -m ARGUMENTS`, which must last until it is told to stop and then end well."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    process = subprocess.Popen([sys.executable, "-m", *arguments], env=environment)
    try:
        yield
        assert process.poll() is None, "the worker has ended"
        process.terminate()
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
