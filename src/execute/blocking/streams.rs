//! What a stream read needs in order to be sent more than once.

use futures_util::future::try_join_all;

use crate::cluster::Query;
use crate::command::{Call, stream_options};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::{Reply, RequestBuf};

pub const NO_LAST_ID: Reply = Reply::fixed(
    b"-ERR slotmux: XREAD with $ could miss entries, as the cluster denies both XINFO and \
      XREVRANGE; allow one of them, or give an id\r\n",
);

/// Replaces each `$` of an XREAD by its stream's last id, so that no entry slips in between two
/// attempts. The streams may be in any slots. `+` stays: the server, too, looks it up afresh
/// whenever it wakes the reader.
pub async fn resolve_last_ids(context: &Context, call: &Call) -> Result<Call, Reply> {
    let request = call.view();
    let keys = stream_options(request).keys;
    let count = keys.len();
    let open_keys: Vec<_> = keys.filter(|key| request.arg(key + count) == b"$").collect();
    if !call.command.flags.read_only || open_keys.is_empty() {
        return Ok(call.clone());
    }
    let ids = try_join_all(open_keys.iter().map(|key| last_id(context, request.arg(*key)))).await?;
    let mut args: Vec<_> = request.args().collect();
    for (key, id) in open_keys.iter().zip(&ids) {
        args[key + count] = id.as_bytes();
    }
    Ok(Call { request: RequestBuf::new(&args), ..call.clone() })
}

async fn last_id(context: &Context, key: &[u8]) -> Result<String, Reply> {
    let question = Query::read(&[&b"XINFO"[..], b"STREAM", key]);
    let info = context.own_gateway().run(slot_of(key), &question).await?;
    match info.field("last-generated-id") {
        Some(id) => return Ok(id.text()),
        // The read itself will report a wrong type.
        None if info.is_error_of("ERR no such key") || info.is_error_of("WRONGTYPE") => {
            return Ok("0-0".into());
        }
        None => {}
    }
    // No entry lies between the last one and the last id, so either will do.
    let question = Query::read(&[&b"XREVRANGE"[..], key, b"+", b"-", b"COUNT", b"1"]);
    for gateway in [&context.own_gateway(), &context.gateway] {
        let entries = gateway.run(slot_of(key), &question).await?;
        if !entries.is_error() || entries.is_error_of("WRONGTYPE") {
            let id = entries.elements().next().and_then(|entry| entry.elements().next());
            return Ok(id.map_or("0-0".into(), |id| id.text()));
        }
    }
    Err(NO_LAST_ID)
}
