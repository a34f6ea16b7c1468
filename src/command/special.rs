//! The commands that slotmux does not simply send to the owner of their keys.

/// How a command is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Sent to the owner of its keys.
    Keyed,
    /// Has no keys, and any master gives the answer.
    AnyMaster,
    /// Waits for data, on a connection of its own.
    Blocking,
    /// XREAD and XREADGROUP: keyed, or blocking when they have BLOCK.
    StreamRead,
    Script(Script),
    /// PUBLISH and SPUBLISH, routed by the slot of their channel.
    Publish,
    /// MOVE and COPY, which can name another database.
    BetweenDatabases,
    /// Concerns the client's own connection, or this proxy.
    Local(Local),
    /// Concerns the whole cluster.
    Wide(Wide),
    /// Refused on purpose, for this reason.
    Refused(&'static str),
    /// A command without keys that slotmux has never heard of. It might change the state of a
    /// shared connection, so it is not passed on.
    Unlisted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Script {
    Eval,
    EvalSha,
    Function,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    Ping,
    Echo,
    Quit,
    Reset,
    Select,
    Hello,
    Auth,
    WhoAmI,
    Role,
    Time,
    Info,
    /// What a standalone server says to CLUSTER and its relatives.
    ClusterDisabled,
    ClientId,
    ClientGetName,
    ClientSetName,
    ClientSetInfo,
    ClientInfo,
    ClientList,
    ClientKill,
    ClientUnblock,
    ClientReply,
    ClientNoEvict,
    ClientCapa,
    ClientTracking,
    ClientCaching,
    ClientTrackingInfo,
    ClientGetRedir,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Wait,
    Monitor,
    SlowLog,
    Subscription(PubSub),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PubSub {
    Subscribe,
    Unsubscribe,
    PatternSubscribe,
    PatternUnsubscribe,
    ShardSubscribe,
    ShardUnsubscribe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wide {
    Scan,
    Keys,
    DbSize,
    RandomKey,
    FlushDb,
    FlushAll,
    ConfigGet,
    ConfigSet,
    /// SCRIPT's and FUNCTION's subcommands.
    Scripting,
    /// PUBSUB's subcommands.
    PubSubQuery,
    /// The smallest integer that a master answers.
    Minimum,
    /// The sum of the integers that the masters answer.
    Sum,
    /// Must succeed on every master.
    EveryMaster,
    /// Needs `clients.allow_admin`, and must succeed on every node.
    AdminEveryNode,
    /// Needs `clients.allow_admin`, and any master gives the answer.
    AdminAnyMaster,
    MemoryStats,
    /// LATENCY's reports.
    Latency,
    /// A module's command on all keys, such as a search. Only the module can make it cover all shards.
    Module,
}

/// What is done when a command's keys are in several slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcrossSlots {
    /// Split by slot; each key comes with `stride - 1` values.
    FanOut {
        merge: Merge,
        stride: usize,
        frame: Frame,
    },
    /// XREAD and XREADGROUP: split by slot, each key with its id.
    Streams,
    /// Computed by the server in one slot, over temporary copies of the other operands.
    Gather,
    /// Takes from the first key and delivers to the second.
    Move,
    /// Pops from the first key that has something.
    FirstOf,
    Refuse,
}

/// What a fan-out has beside its keys and their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    Bare,
    /// A last argument that applies to all keys.
    LastShared,
    /// The number of keys before them, and options after them.
    Counted,
}

/// How the replies to the parts of a fan-out become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// One element for each key, in the order asked.
    Elements,
    Sum,
    /// Success, unless a part answers null.
    AllOk,
}

/// Commands served without the cluster, with their arity. They work before it has been reached,
/// and on servers that lack them.
pub const LOCAL: &[(&str, i64, Local)] = &[
    ("ping", -1, Local::Ping),
    ("echo", 2, Local::Echo),
    ("quit", -1, Local::Quit),
    ("reset", 1, Local::Reset),
    ("select", 2, Local::Select),
    ("hello", -1, Local::Hello),
    ("auth", -2, Local::Auth),
    ("acl|whoami", 2, Local::WhoAmI),
    ("role", 1, Local::Role),
    ("time", 1, Local::Time),
    ("info", -1, Local::Info),
    ("client|id", 2, Local::ClientId),
    ("client|getname", 2, Local::ClientGetName),
    ("client|setname", 3, Local::ClientSetName),
    ("client|setinfo", 4, Local::ClientSetInfo),
    ("client|info", 2, Local::ClientInfo),
    ("client|list", -2, Local::ClientList),
    ("client|kill", -3, Local::ClientKill),
    ("client|unblock", -3, Local::ClientUnblock),
    ("client|reply", 3, Local::ClientReply),
    ("client|no-evict", 3, Local::ClientNoEvict),
    ("client|tracking", -3, Local::ClientTracking),
    ("client|caching", 3, Local::ClientCaching),
    ("client|trackinginfo", 2, Local::ClientTrackingInfo),
    ("client|getredir", 2, Local::ClientGetRedir),
    ("multi", 1, Local::Multi),
    ("exec", 1, Local::Exec),
    ("discard", 1, Local::Discard),
    ("unwatch", 1, Local::Unwatch),
    ("wait", 3, Local::Wait),
    ("monitor", 1, Local::Monitor),
    ("slowlog|get", -2, Local::SlowLog),
    ("slowlog|len", 2, Local::SlowLog),
    ("slowlog|reset", 2, Local::SlowLog),
    ("subscribe", -2, Local::Subscription(PubSub::Subscribe)),
    ("unsubscribe", -1, Local::Subscription(PubSub::Unsubscribe)),
    ("psubscribe", -2, Local::Subscription(PubSub::PatternSubscribe)),
    ("punsubscribe", -1, Local::Subscription(PubSub::PatternUnsubscribe)),
    ("ssubscribe", -2, Local::Subscription(PubSub::ShardSubscribe)),
    ("sunsubscribe", -1, Local::Subscription(PubSub::ShardUnsubscribe)),
];

/// The ACL categories of a local command, for as long as no server has told them.
pub fn local_categories(name: &str) -> &'static [&'static str] {
    match name {
        "client|list" | "client|kill" | "client|unblock" | "client|no-evict" => {
            &["@admin", "@dangerous", "@connection"]
        }
        "monitor" | "role" | "slowlog|get" | "slowlog|len" | "slowlog|reset" => {
            &["@admin", "@dangerous"]
        }
        "info" => &["@dangerous"],
        "time" | "acl|whoami" => &[],
        "multi" | "exec" | "discard" | "unwatch" => &["@transaction"],
        _ if name.ends_with("subscribe") => &["@pubsub"],
        _ => &["@connection"],
    }
}

const ONE_NODE: &str = "it concerns a single node; connect to that node directly";
const REPLICATION: &str = "replication belongs to the cluster; connect to a node directly";
const SHARED: &str = "it would affect the other clients that share a connection to the node";

/// The kind of a listed command.
pub fn kind_of(name: &str) -> Option<Kind> {
    if let Some((_, _, local)) = LOCAL.iter().find(|(listed, ..)| *listed == name) {
        return Some(Kind::Local(*local));
    }
    let (family, subcommand) = name.split_once('|').unwrap_or((name, ""));
    Some(match (family, subcommand) {
        ("cluster" | "asking" | "readonly" | "readwrite" | "clusterscan" | "trimslots", _) => {
            Kind::Local(Local::ClusterDisabled)
        }
        (_, "help") | ("command" | "lolwut" | "pfselftest", _) => Kind::AnyMaster,
        ("acl", "cat" | "genpass") | ("module", "list") => Kind::AnyMaster,
        ("watch", _) => Kind::Local(Local::Watch),
        ("waitaof", _) => Kind::Local(Local::Wait),
        ("client", "capa") => Kind::Local(Local::ClientCapa),
        ("xread" | "xreadgroup", _) => Kind::StreamRead,
        ("eval" | "eval_ro", _) => Kind::Script(Script::Eval),
        ("evalsha" | "evalsha_ro", _) => Kind::Script(Script::EvalSha),
        ("fcall" | "fcall_ro", _) => Kind::Script(Script::Function),
        ("publish" | "spublish", _) => Kind::Publish,
        ("move" | "copy", _) => Kind::BetweenDatabases,
        ("scan", _) => Kind::Wide(Wide::Scan),
        ("keys", _) => Kind::Wide(Wide::Keys),
        ("dbsize", _) => Kind::Wide(Wide::DbSize),
        ("randomkey", _) => Kind::Wide(Wide::RandomKey),
        ("flushdb", _) => Kind::Wide(Wide::FlushDb),
        ("flushall", _) => Kind::Wide(Wide::FlushAll),
        ("config", "get") => Kind::Wide(Wide::ConfigGet),
        ("config", "set") => Kind::Wide(Wide::ConfigSet),
        ("script", "debug") | ("client", "no-touch" | "import-source") => Kind::Refused(SHARED),
        ("script" | "function", _) => Kind::Wide(Wide::Scripting),
        ("pubsub", _) => Kind::Wide(Wide::PubSubQuery),
        ("lastsave", _) => Kind::Wide(Wide::Minimum),
        ("latency", "latest" | "history" | "histogram" | "doctor" | "graph") => {
            Kind::Wide(Wide::Latency)
        }
        ("memory", "stats") => Kind::Wide(Wide::MemoryStats),
        ("commandlog", "get" | "len" | "reset") => Kind::Local(Local::SlowLog),
        ("memory", "purge") => Kind::Wide(Wide::EveryMaster),
        ("config", "rewrite" | "resetstat")
        | ("acl", "setuser" | "deluser" | "load" | "save")
        | ("module", "load" | "loadex" | "unload")
        | ("latency", "reset")
        | ("save" | "bgsave" | "bgrewriteaof", _) => Kind::Wide(Wide::AdminEveryNode),
        ("acl", "list" | "users" | "getuser" | "dryrun") => Kind::Wide(Wide::AdminAnyMaster),
        ("acl", "log")
        | ("memory", "doctor" | "malloc-stats")
        | ("client", "pause" | "unpause")
        | ("commandlog" | "hotkeys" | "debug" | "shutdown" | "pfdebug", _) => {
            Kind::Refused(ONE_NODE)
        }
        ("sync" | "psync" | "replconf" | "replicaof" | "slaveof" | "failover", _) => {
            Kind::Refused(REPLICATION)
        }
        ("migrate" | "restore-asking", _) => {
            Kind::Refused("it moves keys behind the proxy's back; use DUMP and RESTORE")
        }
        ("swapdb", _) => Kind::Refused("a database is part of each key's stored name"),
        _ => return None,
    })
}

pub fn across_slots(name: &str) -> AcrossSlots {
    let fan_out = |merge, stride, frame| AcrossSlots::FanOut { merge, stride, frame };
    match name {
        "mget" => fan_out(Merge::Elements, 1, Frame::Bare),
        "mset" => fan_out(Merge::AllOk, 2, Frame::Bare),
        "msetex" => fan_out(Merge::AllOk, 2, Frame::Counted),
        "del" | "unlink" | "exists" | "touch" => fan_out(Merge::Sum, 1, Frame::Bare),
        "xread" | "xreadgroup" => AcrossSlots::Streams,
        "sinter" | "sunion" | "sdiff" | "sintercard" | "sinterstore" | "sunionstore"
        | "sdiffstore" | "zinter" | "zunion" | "zdiff" | "zintercard" | "zinterstore"
        | "zunionstore" | "zdiffstore" | "zrangestore" | "geosearchstore" | "georadius"
        | "georadiusbymember" | "sort" | "bitop" | "pfcount" | "pfmerge" | "lcs" | "copy" => {
            AcrossSlots::Gather
        }
        "rename" | "renamenx" | "lmove" | "rpoplpush" | "smove" | "blmove" | "brpoplpush" => {
            AcrossSlots::Move
        }
        "lmpop" | "zmpop" | "blpop" | "brpop" | "blmpop" | "bzpopmin" | "bzpopmax" | "bzmpop" => {
            AcrossSlots::FirstOf
        }
        _ => super::modules::across_slots(name),
    }
}

/// Whether a read-only command answers from the value of its key alone, given its tips.
pub fn is_pure_read(name: &str, tips: &[String]) -> bool {
    match name {
        // Their order varies between servers, but means nothing by itself.
        "hgetall" | "smembers" => true,
        // These answer from, or act on, what is stored beside the value.
        "expiretime" | "pexpiretime" | "touch" | "memory|usage" | "pfcount" | "sort_ro" => false,
        // Not every server tips these as nondeterministic.
        "httl" | "hpttl" | "hexpiretime" | "hpexpiretime" | "vrandmember" => false,
        // Consumer groups change without the key being reported as changed.
        "xinfo|groups" | "xinfo|stream" => false,
        _ => !tips.iter().any(|tip| tip.starts_with("nondeterministic")),
    }
}
