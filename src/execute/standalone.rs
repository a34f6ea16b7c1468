//! Serves from a standalone server, which gets each command as the client wrote it.
//!
//! Only two things are the proxy's: the record of a switch, which it hides, and SCAN cursors, which
//! it marks so that one from before a switch starts over.

use super::checks::check_supported;
use super::context::Context;
use crate::cluster::Query;
use crate::command::{Call, Command, Kind, Wide};
use crate::fleet;
use crate::resp::{Reply, Request, RequestBuf, RespWrite};

const CURSOR_BITS: u32 = 36;
/// Leaves room for the number of switches within the 53 bits of a double.
const CURSOR_MARK: u64 = 0x1_5a00;
const RANDOM_DRAWS: usize = 32;

pub fn prepare(context: &Context, call: Call) -> Result<Call, Reply> {
    let flags = call.command.flags;
    if !flags.suits_standalone {
        check_supported(context, &call)?;
    } else if flags.admin && !context.settings().clients.allow_admin {
        return Err(super::checks::unsupported(call.command, super::checks::ADMIN));
    }
    let is_scan = call.command.kind == Kind::Wide(Wide::Scan);
    let Some(cursor) = is_scan.then(|| number(call.view().arg(1))).flatten() else {
        return Ok(call);
    };
    let is_current = cursor >> CURSOR_BITS == mark(context);
    let cursor = if is_current { cursor % (1 << CURSOR_BITS) } else { 0 }.to_string();
    let mut args = Vec::from_iter(call.view().args());
    args[1] = cursor.as_bytes();
    Ok(Call { request: RequestBuf::new(&args), ..call.clone() })
}

fn mark(context: &Context) -> u64 {
    CURSOR_MARK + context.settings().in_force.renamings % 256
}

fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Whether the command would count or show the record, so that it must go through [`run`].
pub fn meets_record(context: &Context, command: &Command) -> bool {
    matches!(command.kind, Kind::Wide(Wide::DbSize | Wide::RandomKey))
        && context.db + 1 == context.databases()
}

/// Runs a prepared call that does not block.
pub async fn run(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let (gateway, record) = (&context.gateway, fleet::record_key());
    let reply = match call.command.kind {
        Kind::Wide(Wide::DbSize) if meets_record(context, call.command) => {
            let both = Query::transaction([call.into(), Query::exists([&record[..]])]);
            let both = context.own_gateway().try_run(0, &both).await?;
            let counts = both.elements().filter_map(|it| it.as_integer());
            Reply::integer(counts.reduce(|all, own| all - own).unwrap_or(0))
        }
        Kind::Wide(Wide::RandomKey) => {
            for _ in 0..RANDOM_DRAWS {
                let key = gateway.try_run(0, &call.into()).await?;
                if key.as_bytes() != Some(&record) {
                    return Ok(key);
                }
            }
            Reply::null(context.protocol())
        }
        _ => gateway.try_run(0, &call.into()).await?,
    };
    if matches!(call.command.kind, Kind::Wide(Wide::FlushAll | Wide::FlushDb)) {
        context.services().fleet.restore_record().await;
    }
    Ok(reply)
}

/// `None` if the reply to a command about the whole server needs no change.
pub fn amend(context: &Context, wide: Wide, reply: &[u8]) -> Option<Reply> {
    let reply = || Reply::from_raw(reply.to_vec()).into_result().ok();
    let without_record = |keys: Reply| {
        let record = fleet::record_key();
        Reply::array(&Vec::from_iter(keys.elements().filter(|it| it.as_bytes() != Some(&record))))
    };
    match wide {
        Wide::Keys => reply().map(without_record),
        Wide::ConfigGet => Some(super::wide::as_standalone(context, &reply()?)),
        Wide::Scan => {
            let mut parts = reply()?.elements();
            let cursor = match number(parts.next()?.as_bytes()?)? {
                0 => 0,
                cursor if cursor >> CURSOR_BITS == 0 => mark(context) << CURSOR_BITS | cursor,
                _ => return Some(Reply::refusal("the server's cursor is too large")),
            };
            Some(Reply::array(&[Reply::bulk(cursor.to_string()), without_record(parts.next()?)]))
        }
        _ => None,
    }
}

/// The server's INFO, in which `own_fields` replace those of the same names.
pub async fn info(
    context: &Context,
    request: Request<'_>,
    own_fields: &[(&str, String)],
) -> Result<Reply, Reply> {
    let (last, record) = (context.databases() - 1, fleet::record_key());
    let profile = crate::cluster::Profile { db: last, ..Default::default() };
    let text =
        context.plain_gateway().try_run(0, &Query::read(&Vec::from_iter(request.args()))).await?;
    let (text, last) = (text.text(), format!("db{last}"));
    let mut shown = String::new();
    for line in text.lines() {
        let (name, value) = line.split_once(':').unwrap_or_default();
        let mut own = own_fields.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        if name == last
            && let Some((keys, rest)) =
                value.strip_prefix("keys=").and_then(|it| it.split_once(','))
        {
            let gateway = context.cluster().gateway(&profile);
            let records = gateway.try_run(0, &Query::exists([&record[..]])).await?.as_integer();
            match keys.parse().unwrap_or(0) - records.unwrap_or(0) {
                ..=0 => continue,
                keys => own = Some(format!("keys={keys},{rest}")),
            }
        }
        shown += &own.map_or_else(|| format!("{line}\r\n"), |own| format!("{name}:{own}\r\n"));
        if line == "# Server" {
            shown += &format!("slotmux_version:{}\r\n", env!("CARGO_PKG_VERSION"));
        }
    }
    Ok(Reply::build(|out| out.put_text(context.protocol(), shown.as_bytes())))
}
