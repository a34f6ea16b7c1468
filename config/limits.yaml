# The Python package limits: slotmux --config limits.yaml --seed HOST:PORT
#
# Its reset() lists keys from inside a script. See docs/frameworks.md.
keyspace:
  pins:
    - {name: limits, prefixes: ["LIMITS:"]}
