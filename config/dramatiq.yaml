# Dramatiq: slotmux --config dramatiq.yaml --seed HOST:PORT
#
# Its script declares the key "dramatiq" and builds others from it, so the prefix has no colon.
# See docs/frameworks.md.
keyspace:
  pins:
    - {name: dramatiq, prefixes: ["dramatiq"]}
