# RQ: slotmux --config rq.yaml --seed HOST:PORT
#
# Its transactions, WATCH and scripts span keys that all start with "rq:". See docs/frameworks.md.
keyspace:
  pins:
    - {name: rq, prefixes: ["rq:"]}
