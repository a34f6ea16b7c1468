"""Dramatiq with two worker processes: a delay, a retry, a failure, and then rounds of groups."""

import dramatiq
from common import PATIENCE, URL, rounds, wait_until, worker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import ResultFailure, Results
from dramatiq.results.backends import RedisBackend
from redis import Redis

broker = RedisBroker(url=URL)
broker.add_middleware(Results(backend=RedisBackend(url=URL), store_results=True))
dramatiq.set_broker(broker)
ledger = Redis.from_url(URL)
WAIT = {"block": True, "timeout": PATIENCE * 1000}


@dramatiq.actor
def record(number):
    ledger.rpush("done", number)
    return number


@dramatiq.actor(queue_name="high")
def record_soon(number):
    return record(number)


@dramatiq.actor(max_retries=0)
def divide(dividend, divisor):
    return dividend / divisor


# By default, the first retry would come after fifteen seconds or more.
@dramatiq.actor(queue_name="high", min_backoff=10)
def flaky():
    attempts = ledger.incr("attempts")
    if attempts == 1:
        raise RuntimeError("once")
    return attempts


@dramatiq.actor(queue_name="unserved")
def forgotten():
    pass


def wait_for_empty_queues():
    for queue in ("default", "high"):
        broker.join(queue, interval=20, timeout=PATIENCE * 1000)


def features():
    later = divide.send_with_options(args=(1, 2), delay=50)
    retried = flaky.send()
    failing = divide.send(1, 0)
    chain = (divide.message(12, 4) | divide.message(6)).run()
    # redis-py gives up on a blocked read after five seconds, and a worker may take longer to start.
    wait_for_empty_queues()
    assert [it.get_result(**WAIT) for it in (later, retried, chain)] == [0.5, 2, 2]
    try:
        failing.get_result(**WAIT)
    except ResultFailure as failure:
        assert failure.orig_exc_type == "ZeroDivisionError"
    else:
        raise AssertionError("the failure has a result")
    wait_until(lambda: ledger.zcard("dramatiq:default.XQ") == 1)

    forgotten.send()
    forgotten.send_with_options(delay=50)
    assert len(ledger.keys("dramatiq:unserved*")) == 4
    broker.flush("unserved")
    assert ledger.keys("dramatiq:unserved*") == []


def main():
    command = ["dramatiq", "dramatiq_app", "--processes", "2"]
    with worker(*command, "--queues", "default", "high"):
        features()
        for number in rounds():
            numbers = range(number * 10, number * 10 + 10)
            messages = [(record, record_soon)[n % 2].message(n) for n in numbers]
            results = dramatiq.group(messages).run().get_results(**WAIT)
            assert list(results) == list(numbers)
        wait_for_empty_queues()
    assert sorted(map(int, ledger.lrange("done", 0, -1))) == list(range(numbers.stop))
    assert ledger.keys("dramatiq:__acks__*") == []


if __name__ == "__main__":
    main()
