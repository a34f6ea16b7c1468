# Sidekiq: slotmux --config sidekiq.yaml --seed HOST:PORT
#
# Its keys share no prefix, so its database is pinned whole. See docs/frameworks.md.
keyspace:
  pins:
    - {name: sidekiq, database: 3}  # REDIS_URL=redis://PROXY:6379/3
