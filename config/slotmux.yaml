# slotmux settings: slotmux --config slotmux.yaml
#
# Every key is optional and is shown at its default; only the seeds must come from somewhere.
# SLOTMUX_* variables override this file, and flags override both. See docs/configuration.md.

listen: ["127.0.0.1:6379"]  # one or a list: ip:port, a port, or unix:/path
admin: 127.0.0.1:9379       # HTTP for metrics, probes and status; or off
admin_remote: probes        # other hosts get probes and metrics only; all adds key names
workers: auto               # the CPUs available, at most 8; or a number
batch_interval: 200us       # a busy worker gathers requests for up to this long; 0s never does
drain: 10s                  # time to finish requests after SIGTERM

source: null                # a standalone server to serve from until `slotmux switch`
source_password_file: null  # its password, or that of an export's target
source_ca_file: null        # certificates to trust for it; turns TLS on

log:
  level: info               # error | warn | info | debug | trace
  format: text              # text | json

cluster:
  seeds: []                 # any nodes: host:port, or redis:// and rediss:// URLs
  username: null
  password: null            # quote it if it has punctuation
  password_file: null       # in place of password; read again when it changes
  tls: null                 # {} trusts the system's roots, or:
  # tls:
  #   ca_file: /etc/slotmux/cluster-ca.crt
  #   cert_file: /etc/slotmux/proxy.crt   # if the nodes ask for a certificate
  #   key_file: /etc/slotmux/proxy.key
  #   server_name: redis.example.com      # verified in place of each node's host
  read_from: master         # master | replica | any | nearest
  # zone: eu-west-1a        # nearest prefers nodes with this availability-zone
  timeout: 15s              # a node that owes replies and is silent this long is dropped
  hold: 30s                 # how long a request that has not run waits for its slot
  refresh: 10s              # between routine reads of the topology
  health_poll: 5s           # between polls of the nodes for metrics; 0s turns them off
  max_leases: 1024          # connections per node and worker for blocking commands and WATCH
  address_map: {}           # announced to reachable: {"10.0.0.5:6379": "127.0.0.1:7005"}

clients:
  password: null            # like requirepass
  password_file: null
  auth: local               # cluster: the cluster checks AUTH, and its ACL rules apply
  tls: null
  # tls:
  #   cert_file: /etc/slotmux/server.crt
  #   key_file: /etc/slotmux/server.key
  #   ca_file: /etc/slotmux/clients-ca.crt  # requires client certificates
  protected_mode: true      # no anonymous clients from other hosts
  allow_admin: false        # CONFIG SET and other commands that reconfigure the servers
  deny: []                  # refused with NOPERM, such as [flushall, config set, "@admin"]
  # sentinel: mymaster      # answer Sentinel clients, with this proxy as that master
  max: 10000
  idle_timeout: 0s          # never
  buffer_limit: 64mb        # unread replies of one client; 1mb is 1048576 bytes
  stall_timeout: 60s        # a client over buffer_limit that moves no byte this long is dropped
  query_limit: 1gb          # unprocessed requests of one client
  memory_limit: 2gb         # all that requests make the proxy hold
  socket_mode: 0660         # permissions of Unix sockets
  slowlog_threshold: 10ms
  slowlog_length: 128

# Give every proxy of one cluster the same keyspace settings.
keyspace:
  cross_slot: emulate       # refuse: answer CROSSSLOT; MGET and its like still fan out
  databases: 16
  pins: []                  # keys kept in one slot, so that scripts and WATCH can span them
  # pins:
  #   - {name: rq, prefixes: ["rq:"]}
  #   - {name: bull, groups: ["bull:*:"]}   # one slot for each queue
  #   - {name: celery, database: 2}
  atomic: []                # atomic across slots: all, or [{prefixes: ["account:"]}, {database: 2}]
  gather_limit: 64mb        # data that one emulated command may copy between slots
  module_commands: []       # those without keys that cover the whole cluster, such as ["ft.*"]

hot_keys:
  mode: detect              # off | detect | copies | cache
  threshold: 1000           # reads per second of one key through this proxy
  fleet_threshold: 5000     # the same through all proxies together
  combine: false            # send a hot key's increments, and its equal reads, as one command
  always: []                # globs that count as hot from their first read
  never: []                 # globs that are always read from their owner
  copies: auto              # one on each other master, at most 16; or a number
  max_staleness: 1s         # the longest that a write made elsewhere can go unseen
  max_value: 1mb            # larger values are neither copied nor cached
  cache_size: 64mb          # for the whole process
