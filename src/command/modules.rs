//! What the well-known modules do not say about their commands, or say wrongly.

use super::keys::{KeyAccess, KeyLayout, KeySpec};
use super::special::{AcrossSlots, Frame, Kind, Merge, Wide};

/// The keys of a command that declares its first one only, at least in some versions.
pub fn hidden_keys(name: &str) -> Option<KeyLayout> {
    let first = |access| KeySpec::range(access, 1, 0);
    Some(KeyLayout::Specs(match name {
        "json.mget" => vec![KeySpec::range(KeyAccess::Read, 1, -2)],
        "cms.merge" | "tdigest.merge" => {
            vec![first(KeyAccess::Update), KeySpec::counted(KeyAccess::Read, 2)]
        }
        "ts.createrule" | "ts.deleterule" => vec![KeySpec::range(KeyAccess::Update, 1, 1)],
        _ => return None,
    }))
}

pub fn across_slots(name: &str) -> AcrossSlots {
    let fan_out = |merge, stride, frame| AcrossSlots::FanOut { merge, stride, frame };
    match name {
        "json.mget" => fan_out(Merge::Elements, 1, Frame::LastShared),
        "json.mset" => fan_out(Merge::AllOk, 3, Frame::Bare),
        "ts.madd" => fan_out(Merge::Elements, 3, Frame::Bare),
        "cms.merge" | "tdigest.merge" => AcrossSlots::Gather,
        _ => AcrossSlots::Refuse,
    }
}

/// Whether a command reads or changes an index of all keys. Some versions of the search module
/// declare the index's name as a key.
pub fn uses_index(name: &str) -> bool {
    match name.trim_start_matches('_').split_once('.') {
        Some(("ft", command)) => !command.starts_with("sug"),
        Some(("ts", command)) => {
            matches!(command, "mget" | "mrange" | "mrevrange" | "queryindex" | "querylabels")
        }
        _ => false,
    }
}

/// Routes a command without keys as its tips ask.
pub fn keyless_kind(tips: &[String], touches_data: bool) -> Kind {
    let tip = |name: &str| tips.iter().find_map(|tip| tip.strip_prefix(name));
    match (tip("request_policy:"), tip("response_policy:")) {
        (None, _) if touches_data => Kind::Wide(Wide::Module),
        (None, _) => Kind::AnyMaster,
        (Some("all_shards"), Some("all_succeeded")) => Kind::Wide(Wide::EveryMaster),
        (Some("all_shards"), Some("agg_sum")) => Kind::Wide(Wide::Sum),
        (Some("all_shards"), Some("agg_min")) => Kind::Wide(Wide::Minimum),
        (Some("all_nodes"), Some("all_succeeded")) => Kind::Wide(Wide::AdminEveryNode),
        _ => Kind::Refused("its replies from several nodes cannot be merged"),
    }
}
