//! SCAN and KEYS.
//!
//! A cursor holds all that is needed to go on, so any proxy can resume it. From its lowest bits:
//!
//! ```text
//! | size class: 2 | the node's cursor: 24 to 42 | fingerprint * masters + shard: the rest of 53 |
//! ```
//!
//! A node's cursor means something only to the process that made it, and a shard's number only
//! within one list of masters. The fingerprint covers both; if it does not fit, the scan starts
//! over, which repeats keys, as SCAN may, and misses none.

use std::collections::HashSet;
use std::rc::Rc;

use bytes::Bytes;

use super::{Context, inspector, read_from, until_settled, visible};
use crate::cluster::{Hold, Node, Unit};
use crate::execute::check_length;
use crate::resp::{Reply, Request, RespWrite};

/// Clients that keep numbers as doubles round larger ones.
const CURSOR_BITS: u32 = 53;
const CLASS_BITS: u32 = 2;
const NODE_CURSOR_BITS: [u32; 4] = [24, 30, 36, 42];
const DEFAULT_COUNT: usize = 10;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    shard: usize,
    node_cursor: u64,
}

impl Position {
    fn decode(cursor: u64, masters: usize) -> Self {
        let (bits, rest) = (NODE_CURSOR_BITS[cursor as usize % 4], cursor >> CLASS_BITS);
        Self { shard: (rest >> bits) as usize % masters.max(1), node_cursor: rest % (1 << bits) }
    }

    fn encode(self, masters: &[Rc<Node>]) -> Option<u64> {
        let class = NODE_CURSOR_BITS.iter().position(|bits| self.node_cursor >> bits == 0)?;
        let (bits, count) = (NODE_CURSOR_BITS[class], masters.len() as u64);
        let mut hash = sha1_smol::Sha1::new();
        masters.iter().for_each(|master| hash.update(master.id.as_bytes()));
        if self.node_cursor != 0 {
            hash.update(masters.get(self.shard)?.run_id().as_bytes());
        }
        let digest = u64::from_le_bytes(*hash.digest().bytes().first_chunk()?);
        let fingerprints = (1u64 << (CURSOR_BITS - CLASS_BITS - bits)).checked_div(count)?;
        let high = digest.checked_rem(fingerprints)? * count + self.shard as u64;
        Some((high << bits | self.node_cursor) << CLASS_BITS | class as u64)
    }
}

/// A SCAN's options. All but MATCH go to the nodes as they are, mistakes included.
struct Options<'a> {
    pattern: Option<&'a [u8]>,
    stored_pattern: Option<Vec<u8>>,
    count: usize,
    others: Vec<&'a [u8]>,
}

impl<'a> Options<'a> {
    fn of(context: &Context, request: Request<'a>) -> Self {
        let (mut pattern, mut count, mut others) = (None, DEFAULT_COUNT, Vec::new());
        for index in (2..request.arg_count()).step_by(2) {
            match request.get(index + 1) {
                Some(value) if request.is(index, "match") => pattern = Some(value),
                value => others.extend([request.arg(index)].into_iter().chain(value)),
            }
            if request.is(index, "count") {
                count = request.integer(index + 1).unwrap_or_default() as usize;
            }
        }
        let stored_pattern = context.names().scan_pattern(context.db, pattern);
        Self { pattern, stored_pattern, count, others }
    }

    fn unit(&self, node_cursor: u64) -> Unit {
        let cursor = node_cursor.to_string();
        let mut args = vec![b"SCAN", cursor.as_bytes()];
        args.extend(self.stored_pattern.iter().flat_map(|pattern| [&b"MATCH"[..], pattern]));
        args.extend(&self.others);
        Unit::read(&args)
    }
}

pub async fn scan(context: &Context, request: Request<'_>) -> Result<Reply, Reply> {
    let cursor = str::from_utf8(request.arg(1)).ok().and_then(|text| text.parse::<u64>().ok());
    let mut cursor = cursor.ok_or_else(|| Reply::error("ERR invalid cursor"))?;
    let (options, cluster) = (Options::of(context, request), context.cluster());
    check_length(context, options.stored_pattern.as_deref().unwrap_or_default())?;
    let (mut keys, mut hold) = (Vec::new(), Hold::new(cluster));
    // The masters are asked who they are only when it matters: in doubt, and before the end.
    let (mut masters, mut is_surveyed) = (cluster.masters(), false);
    loop {
        let position = Position::decode(cursor, masters.len());
        let page = match masters.get(position.shard) {
            Some(master) => {
                Some(read_from(context, master, &options.unit(position.node_cursor)).await)
            }
            None => None,
        };
        let fits = cursor == 0 || position.encode(&masters) == Some(cursor);
        let (node_cursor, found) = match page {
            Some(Ok(page)) if fits => split_page(page)?,
            Some(Ok(_)) if is_surveyed => {
                cursor = 0;
                continue;
            }
            obstacle => {
                if let Some(Err(refusal)) = obstacle {
                    hold.wait_for(&refusal).await?;
                }
                (masters, is_surveyed) = (cluster.survey().await?.masters, true);
                continue;
            }
        };
        keys.extend(
            found
                .iter()
                .filter_map(|key| Some(key.slice_ref(visible(context, key, options.pattern)?))),
        );
        let next = Position { shard: position.shard + usize::from(node_cursor == 0), node_cursor };
        if next.shard == masters.len() {
            let current = cluster.survey().await?.masters;
            if current.iter().map(|it| &it.id).eq(masters.iter().map(|it| &it.id)) {
                return Ok(page_reply(0, &keys));
            }
            (masters, is_surveyed, cursor) = (current, true, 0);
            continue;
        }
        cursor = next
            .encode(&masters)
            .ok_or_else(|| Reply::error("ERR slotmux: a node's cursor is too large"))?;
        if node_cursor != 0 || keys.len() >= options.count {
            return Ok(page_reply(cursor, &keys));
        }
    }
}

/// A node's reply to SCAN, as its next cursor and its keys.
pub fn split_page(page: Reply) -> Result<(u64, Vec<Bytes>), Reply> {
    let mut parts = page.into_result()?.elements();
    let cursor = parts.next().and_then(|cursor| cursor.text().parse().ok());
    let (cursor, keys) = cursor
        .zip(parts.next())
        .ok_or_else(|| Reply::error("ERR slotmux: a node gave an unexpected reply to SCAN"))?;
    Ok((cursor, keys.elements().filter_map(|key| key.to_bytes()).collect()))
}

fn page_reply(cursor: u64, keys: &[Bytes]) -> Reply {
    Reply::build(|out| {
        out.put_array(2);
        out.put_bulk(cursor.to_string());
        out.put_strings(keys);
    })
}

/// The request for a large page of the stored keys that may be in the client's database.
pub fn database_page(context: &Context, node_cursor: u64) -> Unit {
    let stored_pattern = context.names().scan_pattern(context.db, None);
    Options { pattern: None, stored_pattern, count: 0, others: vec![b"COUNT", b"1000"] }
        .unit(node_cursor)
}

pub async fn keys(context: &Context, pattern: &[u8]) -> Result<Reply, Reply> {
    let stored_pattern = context.names().scan_pattern(context.db, Some(pattern));
    let stored_pattern = stored_pattern.as_deref().unwrap_or(b"*");
    check_length(context, stored_pattern)?;
    let unit = Unit::read(&[b"KEYS", stored_pattern]);
    let mut keys = HashSet::new();
    until_settled(context, async || {
        for (_, reply) in inspector(context).on_masters(&unit).await? {
            let stored = reply.into_result()?.elements().filter_map(|key| key.to_bytes());
            keys.extend(
                stored
                    .filter_map(|key| Some(key.slice_ref(visible(context, &key, Some(pattern))?))),
            );
        }
        Ok(())
    })
    .await?;
    Ok(Reply::build(|out| out.put_strings(&Vec::from_iter(keys))))
}
