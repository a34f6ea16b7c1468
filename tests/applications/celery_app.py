"""Celery with a prefork worker: a chain, a failure, remote control, and then rounds of chords."""

from celery import Celery, chord
from common import PATIENCE, URL, rounds, worker
from redis import Redis

app = Celery("celery_app", broker=f"{URL}/1", backend=f"{URL}/2")
ledger = Redis.from_url(URL)


@app.task
def record(number):
    ledger.rpush("done", number)
    return number


@app.task
def total(numbers):
    return sum(numbers)


@app.task
def divide(dividend, divisor):
    return dividend / divisor


def main():
    with worker("celery", "--app", "celery_app", "worker", "--concurrency", "2"):
        assert (total.s([4, 8]) | divide.s(3))().get(PATIENCE) == 4
        assert (
            divide.apply_async((1, 2), countdown=0.1, priority=6).get(PATIENCE) == 0.5
        )
        assert isinstance(
            divide.delay(1, 0).get(PATIENCE, propagate=False), ZeroDivisionError
        )
        assert len(app.control.ping(timeout=PATIENCE, limit=1)) == 1
        for number in rounds():
            numbers = range(number * 10, number * 10 + 10)
            assert chord(record.s(n) for n in numbers)(total.s()).get(PATIENCE) == sum(
                numbers
            )
    assert sorted(map(int, ledger.lrange("done", 0, -1))) == list(range(numbers.stop))
    assert Redis.from_url(f"{URL}/1").exists("celery", "unacked", "unacked_index") == 0


if __name__ == "__main__":
    main()
