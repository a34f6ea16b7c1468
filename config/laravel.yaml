# Laravel's queue: slotmux --config laravel.yaml --seed HOST:PORT
#
# Its scripts span the keys of one queue. "laravel_database_" is REDIS_PREFIX. See docs/frameworks.md.
keyspace:
  pins:
    - {name: laravel, groups: ["laravel_database_queues:*:"]}
