# BullMQ: slotmux --config bullmq.yaml --seed HOST:PORT
#
# Its scripts span keys that all start with its prefix, "bull:" by default. See docs/frameworks.md.
keyspace:
  pins:
    - {name: bull, prefixes: ["bull:"]}
