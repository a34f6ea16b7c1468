//! What a stream read needs in order to be sent more than once.

use futures_util::future::try_join_all;

use crate::cluster::{Failure, Unit};
use crate::command::{Call, stream_options};
use crate::execute::Context;
use crate::keyspace::slot_of;
use crate::resp::{Reply, RequestBuf};

/// Replaces each `$` of an XREAD by its stream's last id, so that no entry slips in between two
/// attempts. The streams may be in any slots. `+` stays: the server, too, looks it up afresh
/// whenever it wakes the reader.
pub async fn resolve_last_ids(context: &Context, call: &Call) -> Result<Call, Reply> {
    let request = call.view();
    let keys = stream_options(request).keys;
    let count = keys.len();
    let open_keys: Vec<_> = keys.filter(|key| request.arg(key + count) == b"$").collect();
    if call.command.name != "xread" || open_keys.is_empty() {
        return Ok(call.clone());
    }
    let ids = try_join_all(open_keys.iter().map(|key| last_id(context, request.arg(*key)))).await?;
    let mut args: Vec<_> = request.args().collect();
    for (key, id) in open_keys.iter().zip(&ids) {
        args[key + count] = id.as_bytes();
    }
    Ok(Call { request: RequestBuf::new(&args), ..call.clone() })
}

async fn last_id(context: &Context, key: &[u8]) -> Result<String, Failure> {
    let question = Unit::read(&[&b"XINFO"[..], b"STREAM", key]);
    let info = context.own_gateway().run(slot_of(key), &question).await?;
    Ok(match info.field("last-generated-id") {
        Some(id) => id.text(),
        None if info.is_error_of("ERR no such key") => "0-0".into(),
        // The read itself will report what is wrong with the key.
        None => "$".into(),
    })
}
