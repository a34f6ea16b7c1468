"""One round of ordinary redis-py work against the port given as the only argument."""

import sys

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry


def work(client):
    values = {f"key:{n}": f"value {n}" for n in range(2000)}
    assert client.mset(values)
    assert client.mget(list(values)) == list(values.values())

    pipeline = client.pipeline(transaction=False)
    for n in range(500):
        pipeline.rpush(f"list:{n}", "x", "y").lpop(f"list:{n}").delete(f"list:{n}")
    assert pipeline.execute() == [2, "x", 1] * 500

    for n in range(100):
        client.hset(f"hash:{n}", mapping={"n": n})
        assert client.hgetall(f"hash:{n}") == {"n": str(n)}
    assert client.info()["cluster_enabled"] == 0


for protocol in (2, 3):
    # Retries would hide the errors that this looks for.
    connection = redis.Redis(
        host="127.0.0.1",
        port=int(sys.argv[1]),
        protocol=protocol,
        decode_responses=True,
        retry=Retry(NoBackoff(), 0),
    )
    work(connection)
connection.incr("rounds")
