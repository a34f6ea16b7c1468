# Prometheus alert rules. They take each scrape job to be the proxies of one cluster.
# Test them with: promtool test rules alerts_test.yaml
groups:
  - name: slotmux-proxy
    rules:
      # Knows a proxy by its recent metrics, so that the job can have any name.
      - alert: SlotmuxDown
        expr: up == 0 and on (job, instance) last_over_time(slotmux_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: SlotmuxNotReady
        expr: slotmux_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its log says why."

      - alert: SlotmuxFailsRequests
        expr: rate(slotmux_request_failures_total[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps failing requests: {{ $labels.reason }}."

      - alert: SlotmuxSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(slotmux_request_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1% of the requests through {{ $labels.instance }} take over 100 ms."

      - alert: SlotmuxRefusesClients
        expr: increase(slotmux_connections_refused_total{reason=~"max_clients|descriptors"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for more clients: {{ $labels.reason }}."

      - alert: SlotmuxReloadFailed
        expr: increase(slotmux_reloads_total{result="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} kept its old settings or certificates. Its log says why."

      - alert: SlotmuxKeyspaceMismatch
        expr: max by (job) (slotmux_keyspace_mismatches) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Proxies with different pins or databases see different keys."

      - alert: SlotmuxOutOfFleet
        expr: slotmux_fleet_up == 0 and slotmux_cluster_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot keep its entry in the fleet. /fleet says why."

      - alert: SlotmuxMixedVersions
        expr: |
          count by (job) (count by (job, version) (slotmux_build_info)) > 1
          or max by (job) (slotmux_fleet_older_proxies) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The proxies run different versions. /fleet lists them."

      # A command's series begins with its first refusal, which increase() alone would miss.
      - alert: SlotmuxRefusesCrossSlot
        expr: |
          sum by (job, command) (
            (slotmux_cross_slot_refusals_total unless slotmux_cross_slot_refusals_total offset 10m)
            or increase(slotmux_cross_slot_refusals_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.command }} gets CROSSSLOT errors. The status page has the keys and advice."

      - alert: SlotmuxStrandedMove
        expr: increase(slotmux_cross_slot_stranded_moves_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A moved value fits neither key. The log of {{ $labels.instance }} says where it is."

      - alert: SlotmuxFollowerBehind
        expr: max by (job) (slotmux_follow_lag_seconds) > 120
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Keys change faster than the follower copies them, so a switch would have to wait."

      - alert: SlotmuxWriteHotKey
        expr: max by (job) (slotmux_hot_keys{kind="write"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "One key takes many writes, which only its master can serve. /hotkeys names it."

  - name: slotmux-cluster
    rules:
      - alert: SlotmuxClusterDown
        expr: max by (job) (slotmux_cluster_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No proxy finds the cluster up with all slots served."

      - alert: SlotmuxSlotsLost
        expr: min by (job) (slotmux_cluster_slots_lost and slotmux_cluster_slots_assigned > 0) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} slots have no working master. The status page marks them."

      - alert: SlotmuxNoReplica
        expr: max by (job, node) (slotmux_cluster_node_replicas) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Master {{ $labels.node }} has no replica that could take over."

      - alert: SlotmuxNodeDown
        expr: |
          max by (job, node) (slotmux_cluster_node_failed) == 1
          or max by (job, node) (slotmux_cluster_node_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is down."

      - alert: SlotmuxNodeMemoryHigh
        expr: |
          max by (job, node) (
            slotmux_cluster_node_memory_bytes / slotmux_cluster_node_memory_limit_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} uses {{ $value | humanizePercentage }} of its maxmemory."

      - alert: SlotmuxReplicaBehind
        expr: |
          max by (job, node) (slotmux_cluster_node_replication_link_up) == 0
          or min by (job, node) (slotmux_cluster_node_replication_lag_bytes) > 16 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.node }} is cut off or over 16 MiB behind; a failover would lose writes."
