"""The rate limiters of the `limits` package."""

import limits
from common import URL

storage = limits.storage.storage_from_string(URL)
three_a_day = limits.parse("3/day")
for strategy in limits.strategies.STRATEGIES.values():
    limiter = strategy(storage)
    for user in ("ann", "bob"):
        assert [limiter.hit(three_a_day, user) for _ in range(4)] == [
            True,
            True,
            True,
            False,
        ]
    assert storage.reset() == 2
    assert limiter.test(three_a_day, "ann")
