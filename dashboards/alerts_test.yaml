# Unit tests of alerts.yaml. Samples are one minute apart.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a proxy that stops answering is down, and other targets are not ours
    interval: 1m
    input_series:
      - series: 'up{job="j", instance="p"}'
        values: 1 1 0x20
      - series: 'slotmux_build_info{job="j", instance="p"}'
        values: 1 1 stale
      - series: 'up{job="other", instance="x"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 3m, alertname: SlotmuxDown, exp_alerts: []}
      - eval_time: 15m
        alertname: SlotmuxDown
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: p}
            exp_annotations:
              summary: "p cannot be scraped."

  - name: a slow start is no alert
    interval: 1m
    input_series:
      - series: 'slotmux_ready{job="j", instance="p"}'
        values: 0 0 1 1 0x5
    alert_rule_test:
      - {eval_time: 2m, alertname: SlotmuxNotReady, exp_alerts: []}
      - eval_time: 7m
        alertname: SlotmuxNotReady
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: p}
            exp_annotations:
              summary: "p is not ready. Its log says why."

  - name: one failover's failures are no alert, and lasting ones are
    interval: 1m
    input_series:
      - series: 'slotmux_request_failures_total{job="j", instance="p", reason="outcome_unknown"}'
        values: 0 9x20
      - series: 'slotmux_request_failures_total{job="j", instance="p", reason="hold_expired"}'
        values: 0+5x20
    alert_rule_test:
      - {eval_time: 3m, alertname: SlotmuxFailsRequests, exp_alerts: []}
      - eval_time: 7m
        alertname: SlotmuxFailsRequests
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: p, reason: hold_expired}
            exp_annotations:
              summary: "p keeps failing requests: hold_expired."

  - name: only the proxy with a slow tail is slow
    interval: 1m
    input_series:
      - series: 'slotmux_request_duration_seconds_bucket{job="j", instance="p", le="0.065536"}'
        values: 0+90x20
      - series: 'slotmux_request_duration_seconds_bucket{job="j", instance="p", le="0.262144"}'
        values: 0+100x20
      - series: 'slotmux_request_duration_seconds_bucket{job="j", instance="p", le="+Inf"}'
        values: 0+100x20
      - series: 'slotmux_request_duration_seconds_bucket{job="j", instance="q", le="0.065536"}'
        values: 0+100x20
      - series: 'slotmux_request_duration_seconds_bucket{job="j", instance="q", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - eval_time: 15m
        alertname: SlotmuxSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: p}
            exp_annotations:
              summary: "1% of the requests through p take over 100 ms."

  - name: a full proxy is an alert, and a failed handshake is not
    interval: 1m
    input_series:
      - series: 'slotmux_connections_refused_total{job="j", instance="p", reason="max_clients"}'
        values: 0 0 3x10
      - series: 'slotmux_connections_refused_total{job="j", instance="p", reason="tls"}'
        values: 0+1x12
    alert_rule_test:
      - eval_time: 3m
        alertname: SlotmuxRefusesClients
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: p, reason: max_clients}
            exp_annotations:
              summary: "p has no room for more clients: max_clients."
      - {eval_time: 10m, alertname: SlotmuxRefusesClients, exp_alerts: []}

  - name: a failed reload
    interval: 1m
    input_series:
      - series: 'slotmux_reloads_total{job="j", instance="p", result="failed"}'
        values: 0 0 0 1 1
      - series: 'slotmux_reloads_total{job="j", instance="p", result="ok"}'
        values: 0 1 1 1 1
    alert_rule_test:
      - {eval_time: 2m, alertname: SlotmuxReloadFailed, exp_alerts: []}
      - eval_time: 4m
        alertname: SlotmuxReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: p, result: failed}
            exp_annotations:
              summary: "p kept its old settings or certificates. Its log says why."

  - name: differing settings are one alert for the fleet, once a roll-out should be over
    interval: 1m
    input_series:
      - series: 'slotmux_keyspace_mismatches{job="j", instance="p"}'
        values: 1x10
      - series: 'slotmux_keyspace_mismatches{job="j", instance="q"}'
        values: 1x10
    alert_rule_test:
      - {eval_time: 4m, alertname: SlotmuxKeyspaceMismatch, exp_alerts: []}
      - eval_time: 6m
        alertname: SlotmuxKeyspaceMismatch
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations:
              summary: "Proxies with different pins or databases see different keys."

  - name: the first refusal of a command counts, and so do later ones
    interval: 1m
    input_series:
      - series: 'slotmux_cross_slot_refusals_total{job="j", instance="p", command="eval"}'
        values: _ _ 1x20 2x5
    alert_rule_test:
      - eval_time: 4m
        alertname: SlotmuxRefusesCrossSlot
        exp_alerts:
          - exp_labels: {severity: warning, job: j, command: eval}
            exp_annotations:
              summary: "eval gets CROSSSLOT errors. The status page has the keys and advice."
      - {eval_time: 20m, alertname: SlotmuxRefusesCrossSlot, exp_alerts: []}
      - eval_time: 25m
        alertname: SlotmuxRefusesCrossSlot
        exp_alerts:
          - exp_labels: {severity: warning, job: j, command: eval}
            exp_annotations:
              summary: "eval gets CROSSSLOT errors. The status page has the keys and advice."

  - name: a stranded move
    interval: 1m
    input_series:
      - series: 'slotmux_cross_slot_stranded_moves_total{job="j", instance="p"}'
        values: 0 0 0 1 1
    alert_rule_test:
      - {eval_time: 2m, alertname: SlotmuxStrandedMove, exp_alerts: []}
      - eval_time: 4m
        alertname: SlotmuxStrandedMove
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: p}
            exp_annotations:
              summary: "A moved value fits neither key. The log of p says where it is."

  - name: a key that stays write-hot
    interval: 1m
    input_series:
      - series: 'slotmux_hot_keys{job="j", instance="p", kind="write"}'
        values: 0x9 1x40
      - series: 'slotmux_hot_keys{job="j", instance="p", kind="read"}'
        values: 1x50
    alert_rule_test:
      - {eval_time: 35m, alertname: SlotmuxWriteHotKey, exp_alerts: []}
      - eval_time: 45m
        alertname: SlotmuxWriteHotKey
        exp_alerts:
          - exp_labels: {severity: info, job: j}
            exp_annotations:
              summary: "One key takes many writes, which only its master can serve. /hotkeys names it."

  - name: a proxy is out of the fleet only if the cluster is not to blame
    interval: 1m
    input_series:
      - series: 'slotmux_fleet_up{job="j", instance="p"}'
        values: 0x20
      - series: 'slotmux_cluster_up{job="j", instance="p"}'
        values: 0x4 1x15
    alert_rule_test:
      - {eval_time: 12m, alertname: SlotmuxOutOfFleet, exp_alerts: []}
      - eval_time: 16m
        alertname: SlotmuxOutOfFleet
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: p}
            exp_annotations:
              summary: "p cannot keep its entry in the fleet. /fleet says why."

  - name: an upgrade may take an hour
    interval: 1m
    input_series:
      - series: 'slotmux_build_info{job="j", instance="p", version="1"}'
        values: 1x70
      - series: 'slotmux_build_info{job="j", instance="q", version="2"}'
        values: 1x70
      - series: 'slotmux_fleet_older_proxies{job="k", instance="r"}'
        values: 1x70
      - series: 'slotmux_fleet_older_proxies{job="done", instance="s"}'
        values: 1x30 0x40
    alert_rule_test:
      - {eval_time: 50m, alertname: SlotmuxMixedVersions, exp_alerts: []}
      - eval_time: 65m
        alertname: SlotmuxMixedVersions
        exp_alerts:
          - exp_labels: {severity: info, job: j}
            exp_annotations:
              summary: "The proxies run different versions. /fleet lists them."
          - exp_labels: {severity: info, job: k}
            exp_annotations:
              summary: "The proxies run different versions. /fleet lists them."

  - name: the cluster is down when no proxy finds it up
    interval: 1m
    input_series:
      - series: 'slotmux_cluster_up{job="j", instance="p"}'
        values: 0x10
      - series: 'slotmux_cluster_up{job="j", instance="q"}'
        values: 1x4 0x5
    alert_rule_test:
      - {eval_time: 4m, alertname: SlotmuxClusterDown, exp_alerts: []}
      - eval_time: 8m
        alertname: SlotmuxClusterDown
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations:
              summary: "No proxy finds the cluster up with all slots served."

  - name: slots are lost when every proxy that knows the cluster finds them so
    interval: 1m
    input_series:
      - series: 'slotmux_cluster_slots_lost{job="j", instance="p"}'
        values: 5461x10
      - series: 'slotmux_cluster_slots_assigned{job="j", instance="p"}'
        values: 16384x10
      - series: 'slotmux_cluster_slots_lost{job="j", instance="q"}'
        values: 0x4 5461x5
      - series: 'slotmux_cluster_slots_assigned{job="j", instance="q"}'
        values: 16384x10
      - series: 'slotmux_cluster_slots_lost{job="starting", instance="r"}'
        values: 16384x10
      - series: 'slotmux_cluster_slots_assigned{job="starting", instance="r"}'
        values: 0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: SlotmuxSlotsLost, exp_alerts: []}
      - eval_time: 8m
        alertname: SlotmuxSlotsLost
        exp_alerts:
          - exp_labels: {severity: critical, job: j}
            exp_annotations:
              summary: "5461 slots have no working master. The status page marks them."

  - name: a master may be without a replica while that restarts
    interval: 1m
    input_series:
      - series: 'slotmux_cluster_node_replicas{job="j", instance="p", node="a"}'
        values: 0x20
      - series: 'slotmux_cluster_node_replicas{job="j", instance="p", node="b"}'
        values: 0x10 1x10
    alert_rule_test:
      - eval_time: 16m
        alertname: SlotmuxNoReplica
        exp_alerts:
          - exp_labels: {severity: warning, job: j, node: a}
            exp_annotations:
              summary: "Master a has no replica that could take over."

  - name: a node is down if it has failed or answers no proxy
    interval: 1m
    input_series:
      - series: 'slotmux_cluster_node_failed{job="j", instance="p", node="a"}'
        values: 1x5
      - series: 'slotmux_cluster_node_up{job="j", instance="p", node="b"}'
        values: 0x5
      - series: 'slotmux_cluster_node_up{job="j", instance="p", node="c"}'
        values: 0x5
      - series: 'slotmux_cluster_node_up{job="j", instance="q", node="c"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 4m
        alertname: SlotmuxNodeDown
        exp_alerts:
          - exp_labels: {severity: warning, job: j, node: a}
            exp_annotations:
              summary: "Node a is down."
          - exp_labels: {severity: warning, job: j, node: b}
            exp_annotations:
              summary: "Node b is down."

  - name: a follower is behind only if its lag lasts
    interval: 1m
    input_series:
      - series: 'slotmux_follow_lag_seconds{job="j", instance="p"}'
        values: 200x5 0.02 200x20
    alert_rule_test:
      - {eval_time: 16m, alertname: SlotmuxFollowerBehind, exp_alerts: []}
      - eval_time: 24m
        alertname: SlotmuxFollowerBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations:
              summary: "Keys change faster than the follower copies them, so a switch would have to wait."

  - name: memory counts only against a limit
    interval: 1m
    input_series:
      - series: 'slotmux_cluster_node_memory_bytes{job="j", instance="p", node="a"}'
        values: 95x15
      - series: 'slotmux_cluster_node_memory_limit_bytes{job="j", instance="p", node="a"}'
        values: 100x15
      - series: 'slotmux_cluster_node_memory_bytes{job="j", instance="p", node="b"}'
        values: 95x15
    alert_rule_test:
      - eval_time: 12m
        alertname: SlotmuxNodeMemoryHigh
        exp_alerts:
          - exp_labels: {severity: warning, job: j, node: a}
            exp_annotations:
              summary: "Node a uses 95% of its maxmemory."

  - name: a replica is behind if it is cut off or lags far
    interval: 1m
    input_series:
      - series: 'slotmux_cluster_node_replication_link_up{job="j", instance="p", node="a"}'
        values: 0x10
      - series: 'slotmux_cluster_node_replication_lag_bytes{job="j", instance="p", node="b"}'
        values: 20000000x10
      - series: 'slotmux_cluster_node_replication_lag_bytes{job="j", instance="p", node="c"}'
        values: 4000x10
    alert_rule_test:
      - eval_time: 6m
        alertname: SlotmuxReplicaBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: j, node: a}
            exp_annotations:
              summary: "Replica a is cut off or over 16 MiB behind; a failover would lose writes."
          - exp_labels: {severity: warning, job: j, node: b}
            exp_annotations:
              summary: "Replica b is cut off or over 16 MiB behind; a failover would lose writes."
