//! The table of all that slotmux knows about a command and a server does not say.
//!
//! A command has at most one row. The row of a container, such as `cluster`, also covers those of
//! its subcommands that have none. A command without a row goes to the owner of its keys.

use super::columns::{
    AcrossSlots, Admin, End, Flags, Frame, Increment, Kind, Latency, Listing, Local, Log, Merge,
    PubSub, Script, Scripting, Take, TimeoutAt, Wide,
};
use super::keys::{KeyAccess, KeyLayout, KeySpec};

/// Most of these set the field of [`super::Command`] that has their name.
#[derive(Clone, Copy)]
pub enum Column {
    Is(Kind),
    /// Served without the cluster, so it has this arity and these ACL categories until a server
    /// has told them, and on servers that lack it.
    Own(Local, i64, &'static str),
    Across(AcrossSlots),
    Timeout(TimeoutAt),
    Takes(Take),
    SecretFrom(usize),
    Adds(Increment),
    /// In place of a key specification that misleads.
    Keys(fn() -> KeyLayout),
    /// The same for a command that declares only its first key, at least in some versions.
    HiddenKeys(fn() -> Vec<KeySpec>),
    /// Sets a flag.
    Flag(fn(&mut Flags)),
}

use Column::*;
use End::{Left, Max, Min, Right};
use KeyAccess::{Read, Update};
use TimeoutAt::{Block, FirstInSeconds, LastInMilliseconds, LastInSeconds};

const WAKES: Column = Flag(|it| it.wakes = true);
const NO_AUTH: Column = Flag(|it| it.no_auth = true);
const UNMONITORED: Column = Flag(|it| it.admin = true);
const SHARDED: Column = Flag(|it| it.sharded = true);
const READ_ONLY: Column = Flag(|it| it.read_only_script = true);
const BLANK_IF_MISSING: Column = Flag(|it| it.blank_if_missing = true);
const IMPURE: Column = Flag(|it| it.pure_read = false);
const UNFIT_FOR_LUA: Column = Flag(|it| it.unfit_for_lua = true);
const GATHER: Column = Across(AcrossSlots::Gather);
const STREAMS: Column = Across(AcrossSlots::Streams);
const ANY_MASTER: Column = Is(Kind::AnyMaster);
const ONE_NODE: Column = refused("it concerns a single node; connect to that node directly");

const STANDALONE: Column = Flag(|it| it.suits_standalone = true);
const CONNECTION: &str = "@connection";
const TRANSACTION: &str = "@transaction";
const ADMIN: &str = "@admin @dangerous";
const CLIENT_ADMIN: &str = "@admin @dangerous @connection";

const fn local(local: Local) -> Column {
    Is(Kind::Local(local))
}

const fn subscription(kind: PubSub, arity: i64) -> Column {
    Own(Local::Subscription(kind), arity, "@pubsub")
}

const fn wide(wide: Wide) -> Column {
    Is(Kind::Wide(wide))
}

const fn scripting(subcommand: Scripting) -> Column {
    wide(Wide::Scripting(subcommand))
}

const fn every_node(changes: Admin) -> Column {
    wide(Wide::AdminEveryNode(changes))
}

const fn refused(reason: &'static str) -> Column {
    Is(Kind::Refused(reason))
}

const fn fan_out(merge: Merge, stride: usize, frame: Frame) -> Column {
    Across(AcrossSlots::FanOut { merge, stride, frame })
}

#[rustfmt::skip]
const ROWS: &[(&str, &[Column])] = &[
    // The client's own connection, and this proxy.
    ("ping",                &[Own(Local::Ping, -1, CONNECTION)]),
    ("echo",                &[Own(Local::Echo, 2, CONNECTION)]),
    ("quit",                &[Own(Local::Quit, -1, CONNECTION), NO_AUTH]),
    ("reset",               &[Own(Local::Reset, 1, CONNECTION), NO_AUTH]),
    ("select",              &[Own(Local::Select, 2, CONNECTION)]),
    ("hello",               &[Own(Local::Hello, -1, CONNECTION), NO_AUTH, SecretFrom(2)]),
    ("auth",                &[Own(Local::Auth, -2, CONNECTION), NO_AUTH, SecretFrom(1)]),
    ("acl|whoami",          &[Own(Local::WhoAmI, 2, "")]),
    ("role",                &[Own(Local::Role, 1, ADMIN), UNMONITORED]),
    ("time",                &[Own(Local::Time, 1, "")]),
    ("info",                &[Own(Local::Info, -1, "@dangerous")]),
    ("client|id",           &[Own(Local::ClientId, 2, CONNECTION)]),
    ("client|getname",      &[Own(Local::ClientGetName, 2, CONNECTION)]),
    ("client|setname",      &[Own(Local::ClientSetName, 3, CONNECTION)]),
    ("client|setinfo",      &[Own(Local::ClientSetInfo, 4, CONNECTION)]),
    ("client|info",         &[Own(Local::ClientInfo, 2, CONNECTION)]),
    ("client|list",         &[Own(Local::ClientList, -2, CLIENT_ADMIN), UNMONITORED]),
    ("client|kill",         &[Own(Local::ClientKill, -3, CLIENT_ADMIN), UNMONITORED]),
    ("client|unblock",      &[Own(Local::ClientUnblock, -3, CLIENT_ADMIN)]),
    ("client|reply",        &[Own(Local::ClientReply, 3, CONNECTION)]),
    ("client|no-evict",     &[Own(Local::ClientNoEvict, 3, CLIENT_ADMIN)]),
    ("client|tracking",     &[Own(Local::ClientTracking, -3, CONNECTION)]),
    ("client|caching",      &[Own(Local::ClientCaching, 3, CONNECTION)]),
    ("client|trackinginfo", &[Own(Local::ClientTrackingInfo, 2, CONNECTION)]),
    ("client|getredir",     &[Own(Local::ClientGetRedir, 2, CONNECTION)]),
    ("client|capa",         &[local(Local::ClientCapa)]),
    ("multi",               &[Own(Local::Multi, 1, TRANSACTION)]),
    ("exec",                &[Own(Local::Exec, 1, TRANSACTION)]),
    ("discard",             &[Own(Local::Discard, 1, TRANSACTION)]),
    ("unwatch",             &[Own(Local::Unwatch, 1, TRANSACTION)]),
    ("watch",               &[local(Local::Watch)]),
    ("wait",                &[Own(Local::Wait, 3, CONNECTION), Timeout(LastInMilliseconds)]),
    ("waitaof",             &[local(Local::WaitAof), Timeout(LastInMilliseconds)]),
    ("monitor",             &[Own(Local::Monitor, 1, ADMIN), UNMONITORED]),
    ("slowlog|get",         &[Own(Local::SlowLog(Log::Get), -2, ADMIN), UNMONITORED]),
    ("slowlog|len",         &[Own(Local::SlowLog(Log::Len), 2, ADMIN), UNMONITORED]),
    ("slowlog|reset",       &[Own(Local::SlowLog(Log::Reset), 2, ADMIN), UNMONITORED]),
    ("commandlog|get",      &[local(Local::CommandLog(Log::Get))]),
    ("commandlog|len",      &[local(Local::CommandLog(Log::Len))]),
    ("commandlog|reset",    &[local(Local::CommandLog(Log::Reset))]),
    ("cluster cluster|help asking readonly readwrite clusterscan trimslots", &[local(Local::ClusterDisabled)]),

    // Pub/sub.
    ("subscribe",            &[subscription(PubSub::Subscribe, -2)]),
    ("unsubscribe",          &[subscription(PubSub::Unsubscribe, -1)]),
    ("psubscribe",           &[subscription(PubSub::PatternSubscribe, -2)]),
    ("punsubscribe",         &[subscription(PubSub::PatternUnsubscribe, -1)]),
    ("ssubscribe",           &[subscription(PubSub::ShardSubscribe, -2)]),
    ("sunsubscribe",         &[subscription(PubSub::ShardUnsubscribe, -1)]),
    ("publish",              &[Is(Kind::Publish)]),
    ("spublish",             &[Is(Kind::Publish), SHARDED]),
    ("pubsub|channels",      &[wide(Wide::PubSubQuery(Listing::Channels))]),
    ("pubsub|shardchannels", &[wide(Wide::PubSubQuery(Listing::Channels)), SHARDED]),
    ("pubsub|numsub",        &[wide(Wide::PubSubQuery(Listing::Subscribers))]),
    ("pubsub|shardnumsub",   &[wide(Wide::PubSubQuery(Listing::Subscribers)), SHARDED]),
    ("pubsub|numpat",        &[wide(Wide::PubSubQuery(Listing::Patterns))]),
    ("pubsub",               &[refused("its replies cannot be merged")]),

    // Scripts and functions.
    ("eval",                           &[Is(Kind::Script(Script::Eval))]),
    ("eval_ro",                        &[Is(Kind::Script(Script::Eval)), READ_ONLY]),
    ("evalsha",                        &[Is(Kind::Script(Script::EvalSha))]),
    ("evalsha_ro",                     &[Is(Kind::Script(Script::EvalSha)), READ_ONLY]),
    ("fcall",                          &[Is(Kind::Script(Script::Function))]),
    ("fcall_ro",                       &[Is(Kind::Script(Script::Function)), READ_ONLY]),
    ("script|load",                    &[scripting(Scripting::LoadScript)]),
    ("script|exists",                  &[scripting(Scripting::ScriptExists)]),
    ("script|flush",                   &[scripting(Scripting::FlushScripts)]),
    ("script|show",                    &[scripting(Scripting::ShowScript)]),
    ("script|kill function|kill",      &[scripting(Scripting::Kill)]),
    ("function|stats",                 &[scripting(Scripting::Stats)]),
    ("function|list function|dump",    &[scripting(Scripting::ReadLibraries)]),
    ("function|load",                  &[scripting(Scripting::LoadLibrary)]),
    ("function|restore",               &[scripting(Scripting::RestoreLibraries)]),
    ("function|delete function|flush", &[scripting(Scripting::RemoveLibraries)]),
    ("script function",                &[refused("it is not known which nodes it concerns")]),

    // Pops, moves and stream reads.
    ("blpop",      &[Takes(Take::Pop(Left)), Timeout(LastInSeconds)]),
    ("brpop",      &[Takes(Take::Pop(Right)), Timeout(LastInSeconds)]),
    ("bzpopmin",   &[Takes(Take::Pop(Min)), Timeout(LastInSeconds)]),
    ("bzpopmax",   &[Takes(Take::Pop(Max)), Timeout(LastInSeconds)]),
    ("lmpop",      &[Takes(Take::MultiPop([Left, Right]))]),
    ("blmpop",     &[Takes(Take::MultiPop([Left, Right])), Timeout(FirstInSeconds)]),
    ("zmpop",      &[Takes(Take::MultiPop([Min, Max]))]),
    ("bzmpop",     &[Takes(Take::MultiPop([Min, Max])), Timeout(FirstInSeconds)]),
    ("lmove",      &[Takes(Take::Element(None)), WAKES]),
    ("blmove",     &[Takes(Take::Element(None)), WAKES, Timeout(LastInSeconds)]),
    ("rpoplpush",  &[Takes(Take::Element(Some([Right, Left]))), WAKES]),
    ("brpoplpush", &[Takes(Take::Element(Some([Right, Left]))), WAKES, Timeout(LastInSeconds)]),
    ("smove",      &[Takes(Take::Member), WAKES]),
    ("rename",     &[Takes(Take::Key { replaces: true }), WAKES]),
    ("renamenx",   &[Takes(Take::Key { replaces: false }), WAKES]),
    ("xread",      &[Is(Kind::StreamRead), STREAMS, Timeout(Block), Keys(|| KeyLayout::Streams(Read))]),
    ("xreadgroup", &[Is(Kind::StreamRead), STREAMS, Timeout(Block), Keys(|| KeyLayout::Streams(Update))]),

    // Other commands with several keys.
    ("mget",       &[fan_out(Merge::Elements, 1, Frame::Bare), BLANK_IF_MISSING, Flag(|it| it.shows_each_key = true)]),
    ("mset",       &[fan_out(Merge::AllOk, 2, Frame::Bare)]),
    ("msetex",     &[fan_out(Merge::AllOk, 2, Frame::Counted)]),
    ("msetnx",     &[Flag(|it| it.pairs = true)]),
    ("del unlink", &[fan_out(Merge::Sum, 1, Frame::Bare)]),
    ("exists",     &[fan_out(Merge::Sum, 1, Frame::Bare), BLANK_IF_MISSING]),
    ("touch",      &[fan_out(Merge::Sum, 1, Frame::Bare), IMPURE]),
    ("move",       &[Is(Kind::BetweenDatabases), WAKES]),
    ("copy",       &[Is(Kind::BetweenDatabases), GATHER, WAKES]),
    ("sort",       &[GATHER, Keys(|| KeyLayout::Sort), WAKES]),
    ("sort_ro",    &[Keys(|| KeyLayout::Sort), IMPURE]),
    ("pfcount",    &[GATHER, IMPURE]),
    ("georadius georadiusbymember", &[GATHER, Keys(|| KeyLayout::Radius), WAKES, UNFIT_FOR_LUA]),
    ("zinterstore zunionstore zdiffstore zrangestore geosearchstore", &[GATHER, WAKES]),
    ("sinter sunion sdiff sintercard sinterstore sunionstore sdiffstore zinter zunion zdiff \
      zintercard bitop pfmerge lcs", &[GATHER]),

    // Commands with one key.
    ("lpush rpush zadd zincrby xadd geoadd restore", &[WAKES]),
    ("lpop rpop", &[Flag(|it| it.pops_many = true)]),
    ("bitfield increx", &[UNFIT_FOR_LUA]),
    ("incr",    &[Adds(Increment { sign: 1, amount_at: None, field_at: None })]),
    ("decr",    &[Adds(Increment { sign: -1, amount_at: None, field_at: None })]),
    ("incrby",  &[Adds(Increment { sign: 1, amount_at: Some(2), field_at: None })]),
    ("decrby",  &[Adds(Increment { sign: -1, amount_at: Some(2), field_at: None })]),
    ("hincrby", &[Adds(Increment { sign: 1, amount_at: Some(3), field_at: Some(2) })]),
    ("get getrange substr strlen getbit bitcount hget hmget hlen hexists hstrlen lindex llen \
      lrange scard sismember smismember xlen xrange xrevrange zcard zcount zlexcount zscore \
      zmscore zrank zrevrank zrange zrevrange zrangebyscore zrevrangebyscore zrangebylex \
      zrevrangebylex geodist geopos geosearch", &[BLANK_IF_MISSING]),
    // Their order varies between servers, but means nothing by itself.
    ("hgetall smembers", &[BLANK_IF_MISSING, Flag(|it| it.pure_read = true)]),
    // These answer from what is stored beside the value.
    ("expiretime pexpiretime memory|usage", &[IMPURE]),
    // Not every server tips these as nondeterministic.
    ("httl hpttl hexpiretime hpexpiretime vrandmember", &[IMPURE]),
    // Consumer groups change without the key being reported as changed.
    ("xinfo|groups xinfo|stream", &[IMPURE]),

    // The well-known modules.
    ("json.mget", &[fan_out(Merge::Elements, 1, Frame::LastShared), HiddenKeys(|| vec![KeySpec::range(Read, 1, -2)])]),
    ("json.mset", &[fan_out(Merge::AllOk, 3, Frame::Bare)]),
    ("ts.madd",   &[fan_out(Merge::Elements, 3, Frame::Bare)]),
    ("ts.info",   &[Flag(|it| it.names_in_reply = true)]),
    ("ts.createrule ts.deleterule", &[HiddenKeys(|| vec![KeySpec::range(Update, 1, 1)])]),
    ("cms.merge tdigest.merge", &[GATHER, HiddenKeys(|| vec![KeySpec::range(Update, 1, 0), KeySpec::counted(Read, 2)])]),

    // The whole cluster.
    ("scan",                           &[wide(Wide::Scan)]),
    ("keys",                           &[wide(Wide::Keys)]),
    ("dbsize",                         &[wide(Wide::DbSize)]),
    ("randomkey",                      &[wide(Wide::RandomKey)]),
    ("flushdb",                        &[wide(Wide::FlushDb)]),
    ("flushall",                       &[wide(Wide::FlushAll)]),
    ("lastsave",                       &[wide(Wide::Minimum)]),
    ("memory|stats",                   &[wide(Wide::MemoryStats)]),
    ("memory|purge",                   &[wide(Wide::EveryMaster)]),
    ("latency|latest",                 &[wide(Wide::Latency(Latency::Latest))]),
    ("latency|history",                &[wide(Wide::Latency(Latency::History))]),
    ("latency|histogram",              &[wide(Wide::Latency(Latency::Histogram))]),
    ("latency|doctor latency|graph",   &[wide(Wide::Latency(Latency::Text))]),
    ("latency|reset",                  &[every_node(Admin::LatencyEvents)]),
    ("config|get",                     &[wide(Wide::ConfigGet)]),
    ("config|set",                     &[wide(Wide::ConfigSet), SecretFrom(2)]),
    ("config|resetstat",               &[every_node(Admin::Statistics)]),
    ("config|rewrite",                 &[every_node(Admin::Settings)]),
    ("acl|deluser acl|load acl|save",  &[every_node(Admin::Settings)]),
    ("acl|setuser",                    &[every_node(Admin::Settings), SecretFrom(3)]),
    ("acl|list acl|users acl|getuser", &[wide(Wide::AdminAnyMaster)]),
    ("acl|dryrun",                     &[wide(Wide::AdminAnyMaster), SecretFrom(2)]),
    ("module|load module|loadex",      &[every_node(Admin::Modules), SecretFrom(2)]),
    ("module|unload",                  &[every_node(Admin::Modules)]),
    ("save bgsave bgrewriteaof",       &[every_node(Admin::Nothing)]),
    ("command lolwut pfselftest acl|cat acl|genpass module|list", &[ANY_MASTER]),

    // Refused.
    ("acl|log memory|doctor memory|malloc-stats client|pause client|unpause commandlog hotkeys \
      debug shutdown pfdebug", &[ONE_NODE, STANDALONE]),
    ("script|debug client|no-touch client|import-source",
        &[refused("it would affect the other clients that share a connection to the node")]),
    ("sync psync replconf replicaof slaveof failover",
        &[refused("replication belongs to the cluster; connect to a node directly")]),
    ("migrate restore-asking",
        &[refused("it moves keys behind the proxy's back; use DUMP and RESTORE"), SecretFrom(1), STANDALONE]),
    ("swapdb", &[refused("a database is part of each key's stored name"), STANDALONE]),
];

fn rows() -> impl Iterator<Item = (&'static str, &'static [Column])> {
    ROWS.iter().flat_map(|(names, row)| names.split(' ').map(move |name| (name, *row)))
}

pub fn row(name: &str) -> &'static [Column] {
    let find = |wanted| rows().find(|(name, _)| *name == wanted).map(|(_, row)| row);
    let inherited = || match name.split_once('|')? {
        (_, "help") => Some(&[ANY_MASTER][..]),
        (container, _) => find(container),
    };
    find(name).or_else(inherited).unwrap_or_default()
}

/// The commands that are served without the cluster.
pub fn own_names() -> impl Iterator<Item = &'static str> {
    rows().filter(|(_, row)| matches!(row, [Own(..), ..])).map(|(name, _)| name)
}

/// What the command of this name takes, whether or not the servers have it.
pub fn take_of(name: &str) -> Option<Take> {
    let take = |column: &Column| if let Takes(take) = column { Some(*take) } else { None };
    row(&name.to_lowercase()).iter().find_map(take)
}

/// Whether a module's command reads or changes an index of all keys. Some versions of the search
/// module declare the index's name as a key.
pub fn uses_index(name: &str) -> bool {
    match name.trim_start_matches('_').split_once('.') {
        Some(("ft", command)) => !command.starts_with("sug"),
        Some(("ts", command)) => {
            matches!(command, "mget" | "mrange" | "mrevrange" | "queryindex" | "querylabels")
        }
        _ => false,
    }
}

/// Whether a command can change a stream without the server reporting that to those who track it.
pub fn changes_streams_unreported(name: &str) -> bool {
    let is_reported_or_harmless =
        ["xadd", "xdel", "xtrim", "xread", "xrange", "xrevrange", "xlen", "xpending"]
            .contains(&name);
    name.starts_with('x') && !is_reported_or_harmless && !name.starts_with("xinfo")
}

/// Whether it changes which database every key is in, which is not reported either.
pub fn swaps_databases(name: &str) -> bool {
    name == "swapdb"
}

/// Whether the writes of an ACL category answer with strings, integers and arrays only.
pub fn has_plain_replies(category: &str) -> bool {
    matches!(category, "@string" | "@list" | "@hash" | "@keyspace" | "@bitmap" | "@hyperloglog")
}

/// Whether a read answers with a number or a word, however much its key holds.
pub fn only_measures(name: &str) -> bool {
    ["ttl", "time", "len", "card", "count", "exists", "ismember", "zscore", "rank", "type"]
        .iter()
        .any(|ending| name.ends_with(ending))
}

/// Whether a write is likely to answer with stored values. The words cover modules' commands too.
pub fn returns_data(name: &str) -> bool {
    ["get", "pop", "lmove", "read", "claim", "sort", "radius"]
        .iter()
        .any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_command_has_two_rows() {
        let mut seen = std::collections::HashSet::new();
        super::rows().for_each(|(name, _)| assert!(seen.insert(name), "{name:?}"));
    }
}
