"""redis-py finds its server through a Sentinel, for which it has no password."""

from urllib.parse import urlparse

from common import URL
from redis.sentinel import MasterNotFoundError, Sentinel

url = urlparse(URL)
sentinel = Sentinel(
    [(url.hostname, url.port)], sentinel_kwargs={}, password=url.password
)
assert sentinel.discover_master("main") == (url.hostname, url.port)
assert sentinel.master_for("main").set("found", "yes")
assert sentinel.slave_for("main").get("found") == b"yes"
try:
    sentinel.discover_master("other")
except MasterNotFoundError:
    pass
else:
    raise AssertionError("it knows a master of another name")
