"""redis-py: transactions, WATCH, scripts, locks, blocking pops, pub/sub and streams."""

import redis
from common import PATIENCE, URL


def transactions(client):
    pipeline = client.pipeline()
    pipeline.mset({"a": 1, "b": 2}).incr("a").rpush("c", "x").expire("b", 100)
    assert pipeline.execute() == [True, 2, 1, True]

    seen = []

    def double(pipeline):
        seen.append(int(pipeline.get("a")))
        if len(seen) == 1:
            client.incr("a")
        pipeline.multi()
        pipeline.set("a", seen[-1] * 2)

    client.transaction(double, "a")
    assert (seen, client.get("a")) == ([2, 3], "6")


def scripts(client):
    add = client.register_script("return redis.call('incrby', KEYS[1], ARGV[1])")
    assert add(keys=["b"], args=[3]) == 5
    pipeline = client.pipeline()
    for key in ("a", "b"):
        add(keys=[key], args=[1], client=pipeline)
    assert pipeline.execute() == [7, 6]

    with client.lock("lock", timeout=PATIENCE) as lock:
        assert not client.lock("lock").acquire(blocking=False)
        assert lock.extend(1)
    assert not client.exists("lock")


def messages(client):
    assert list(client.blpop(["empty", "c"], PATIENCE)) == ["c", "x"]
    with client.pubsub() as subscriber:
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=PATIENCE)["type"] == "subscribe"
        assert client.publish("news", "hello") == 1
        assert subscriber.get_message(timeout=PATIENCE)["data"] == "hello"

    client.xgroup_create("events", "readers", mkstream=True)
    entry = client.xadd("events", {"n": "1"})
    streams = dict(client.xreadgroup("readers", "me", {"events": ">"}, block=1000))
    assert list(streams) == ["events"]
    assert client.xack("events", "readers", entry) == 1


for database in (0, 1):
    connection = redis.Redis.from_url(URL, db=database, decode_responses=True)
    transactions(connection)
    scripts(connection)
    messages(connection)
    assert sorted(connection.scan_iter()) == ["a", "b", "events"]
