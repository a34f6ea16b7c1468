# Django Channels: slotmux --config channels.yaml --seed HOST:PORT
#
# A message to a group goes to many channels in one script. See docs/frameworks.md.
keyspace:
  pins:
    - {name: asgi, prefixes: ["asgi"]}
