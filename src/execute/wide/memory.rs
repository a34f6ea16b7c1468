//! MEMORY STATS, over all masters.

use super::Context;
use crate::cluster::Query;
use crate::command::Call;
use crate::resp::{Protocol, Reply, RespWrite};

pub async fn stats(context: &Context, call: &Call) -> Result<Reply, Reply> {
    let query = Query::read(&Vec::from_iter(call.view().args()));
    let replies = context.gateway.on_masters(&query).await?;
    let maps = replies.into_iter().map(|(_, reply)| reply.into_result());
    let maps = maps.collect::<Result<Vec<_>, _>>()?;
    Ok(Reply::build(|out| merge(&maps, context.protocol(), out)))
}

/// Amounts are summed, and ratios averaged.
fn merge(maps: &[Reply], protocol: Protocol, out: &mut Vec<u8>) {
    let mut fields = Vec::<(String, Vec<Reply>)>::new();
    for (name, value) in maps.iter().flat_map(Reply::pairs) {
        let name = name.text();
        match fields.iter_mut().find(|(known, _)| *known == name) {
            Some((_, values)) => values.push(value),
            None => fields.push((name, vec![value])),
        }
    }
    out.put_map(protocol, fields.len());
    for (name, values) in fields {
        out.put_bulk(&name);
        let sum: f64 = values.iter().filter_map(|value| value.text().parse::<f64>().ok()).sum();
        let mean = sum / values.len() as f64;
        match values[0].raw().first() {
            Some(b'*' | b'%') => merge(&values, protocol, out),
            Some(b':') if name.ends_with("-per-key") => out.put_integer(mean as i64),
            Some(b':') => out.put_integer(sum as i64),
            Some(b',') => out.put_line(b',', mean.to_string().as_bytes()),
            _ => out.put_bulk(mean.to_string()),
        }
    }
}
