//! The values that the columns of the command table take.

use crate::resp::Request;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// Changes nothing, so it may be sent twice.
    pub read_only: bool,
    /// Its reply depends on the value of its key and on its arguments alone.
    pub pure_read: bool,
    /// Allowed before authentication.
    pub no_auth: bool,
    /// Not allowed inside MULTI.
    pub no_multi: bool,
    /// Not allowed inside a script.
    pub no_script: bool,
    /// Left out of MONITOR.
    pub admin: bool,
    /// Its second argument names a subcommand.
    pub container: bool,
    pub subcommand: bool,
    /// A node knows of its first key only, so it does not notice when another has migrated.
    pub hides_keys: bool,
    /// A module provides it.
    pub module: bool,
    /// It can hand data to a blocked client.
    pub wakes: bool,
    /// It is about sharded channels.
    pub sharded: bool,
    /// EVAL_RO, EVALSHA_RO or FCALL_RO.
    pub read_only_script: bool,
    /// For a missing key it answers with nothing but nulls, zeros and empty values.
    pub blank_if_missing: bool,
    /// Its reply shows for each key whether that is missing.
    pub shows_each_key: bool,
    /// Its reply has the names of other keys, and no values.
    pub names_in_reply: bool,
    /// Its arguments are keys and values, which a server counts only when it runs the command.
    pub pairs: bool,
    /// It usually answers with stored values rather than with a status or a count.
    pub returns_data: bool,
    /// It is refused only because a cluster has several nodes.
    pub suits_standalone: bool,
    /// It may take memory, so a full server refuses it.
    pub grows: bool,
    /// As a write, it answers with none of the types that only RESP3 has.
    pub plain_reply: bool,
    /// A write whose reply has numbers that Lua would round.
    pub unfit_for_lua: bool,
    /// With a count it answers with an array, and for a missing key with a null array.
    pub pops_many: bool,
    /// A subcommand of CLIENT.
    pub about_client: bool,
}

/// How a command adds to a counter, and answers with its new value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Increment {
    pub(super) sign: i64,
    /// `None` if it adds one.
    pub(super) amount_at: Option<usize>,
    /// `None` if the counter is a string.
    pub field_at: Option<usize>,
}

impl Increment {
    /// `None` if a server would refuse the amount.
    pub fn amount(self, request: Request<'_>) -> Option<i64> {
        self.amount_at.map_or(Some(1), |index| request.integer(index))?.checked_mul(self.sign)
    }
}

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
    WaitAof,
    Monitor,
    SlowLog(Log),
    CommandLog(Log),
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
    Scripting(Scripting),
    PubSubQuery(Listing),
    /// The smallest integer that a master answers.
    Minimum,
    /// The sum of the integers that the masters answer.
    Sum,
    /// Must succeed on every master.
    EveryMaster,
    /// Needs `clients.allow_admin`, and must succeed on every node.
    AdminEveryNode(Admin),
    /// Needs `clients.allow_admin`, and any master gives the answer.
    AdminAnyMaster,
    MemoryStats,
    Latency(Latency),
    /// A module's command on all keys, such as a search. Only the module can make it cover all shards.
    Module,
}

impl Wide {
    pub fn touches_keys(self) -> bool {
        use Wide::{DbSize, FlushAll, FlushDb, Keys, Module, RandomKey, Scan};
        matches!(self, Scan | Keys | DbSize | RandomKey | FlushDb | FlushAll | Module)
    }
}

/// The subcommands of SLOWLOG and COMMANDLOG.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    Get,
    Len,
    Reset,
}

/// The subcommands of SCRIPT and FUNCTION.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scripting {
    LoadScript,
    ScriptExists,
    FlushScripts,
    ShowScript,
    Kill,
    Stats,
    ReadLibraries,
    LoadLibrary,
    RestoreLibraries,
    RemoveLibraries,
}

/// The subcommands of PUBSUB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Channels,
    Subscribers,
    Patterns,
}

/// The reports of LATENCY.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Latency {
    Latest,
    History,
    Histogram,
    Text,
}

/// What a command for every node changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admin {
    /// Nothing that a replica needs when it is promoted.
    Nothing,
    Settings,
    Modules,
    Statistics,
    LatencyEvents,
}

/// Where a command that waits has its timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeoutAt {
    FirstInSeconds,
    LastInSeconds,
    LastInMilliseconds,
    /// In milliseconds, after BLOCK.
    Block,
}

/// What a pop or a move takes from its key. This also says how to undo it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Take {
    /// One element, from the first key that has any.
    Pop(End),
    /// The same, from the one of these ends that follows the keys, and with a count.
    MultiPop([End; 2]),
    /// An element of a list, between these ends or else those that follow the keys.
    Element(Option<[End; 2]>),
    Member,
    Key {
        replaces: bool,
    },
}

impl Take {
    /// The ends that an element is moved from and to. Any that the request names start at `index`.
    pub fn moved_ends(self, request: Request<'_>, index: usize) -> Option<[End; 2]> {
        let Self::Element(fixed) = self else { return None };
        let end = |index| End::at(request, index, End::OF_LISTS);
        fixed.or_else(|| Some([end(index)?, end(index + 1)?]))
    }
}

/// An end of a list or of a sorted set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Left,
    Right,
    Min,
    Max,
}

impl End {
    pub const OF_LISTS: [Self; 2] = [Self::Left, Self::Right];

    /// The one of `ends` that an argument names.
    pub fn at(request: Request<'_>, index: usize, ends: [Self; 2]) -> Option<Self> {
        ends.into_iter().find(|end| request.is(index, end.word()))
    }

    pub fn word(self) -> &'static str {
        ["LEFT", "RIGHT", "MIN", "MAX"][self as usize]
    }

    /// The command that pops from this end of one key.
    pub fn pop(self) -> &'static str {
        ["LPOP", "RPOP", "ZPOPMIN", "ZPOPMAX"][self as usize]
    }

    /// The command that pops from this end of the first of several keys.
    pub fn multi_pop(self) -> &'static str {
        if self.is_of_list() { "LMPOP" } else { "ZMPOP" }
    }

    /// The command that undoes a pop.
    pub fn push(self) -> &'static str {
        ["LPUSH", "RPUSH", "ZADD", "ZADD"][self as usize]
    }

    pub fn is_of_list(self) -> bool {
        Self::OF_LISTS.contains(&self)
    }
}

/// What a command acts on when a script calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// The keys that it names, if any.
    Named,
    Keys,
    Scan,
    Select,
    Copy,
    Info,
    /// A standalone server refuses it.
    Cluster,
    /// A whole shard, with every database in it.
    Shard,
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
