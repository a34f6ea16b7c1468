# Celery: slotmux --config celery.yaml --seed HOST:PORT
#
# Its keys share no prefix, so its databases are pinned whole. See docs/frameworks.md.
keyspace:
  pins:
    - {name: celery, database: 1}          # broker_url = "redis://PROXY:6379/1"
    - {name: celery-results, database: 2}  # result_backend = "redis://PROXY:6379/2"
