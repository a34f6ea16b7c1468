# BullMQ with its queues spread over the cluster: slotmux --config bullmq-queues.yaml --seed HOST:PORT
#
# Each queue has a slot of its own, so a flow cannot span queues; use bullmq.yaml if one does.
# See docs/frameworks.md.
keyspace:
  pins:
    - {name: bull, groups: ["bull:*:"]}
