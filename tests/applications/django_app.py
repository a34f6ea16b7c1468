"""Django's cache framework, with two caches in two databases."""

import django
from common import URL
from django.conf import settings
from django.core.cache import caches

BACKEND = "django.core.cache.backends.redis.RedisCache"
settings.configure(
    CACHES={
        "default": {"BACKEND": BACKEND, "LOCATION": f"{URL}/1"},
        "other": {"BACKEND": BACKEND, "LOCATION": f"{URL}/0"},
    }
)
django.setup()
cache, other = caches["default"], caches["other"]

values = {f"page:{n}": {"number": n} for n in range(100)}
assert cache.set_many(values, timeout=1000) == []
assert cache.get_many([*values, "missing"]) == values
assert other.get_many(values) == {}
other.set("page:1", "kept")

assert cache.add("hits", 1) and not cache.add("hits", 5)
assert cache.incr("hits", 2) == 3
assert cache.touch("hits", None)
assert cache.get_or_set("computed", lambda: [1, 2]) == [1, 2]
cache.delete_many(list(values)[:50])
assert len(cache.get_many(values)) == 50

cache.clear()
assert cache.get_many([*values, "hits"]) == {}
assert other.get("page:1") == "kept"
