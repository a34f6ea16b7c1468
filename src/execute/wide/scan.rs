//! SCAN.
//!
//! A cursor holds all that is needed to go on, so any proxy can resume it. While slots stay in
//! place, a scan goes master by master with the nodes' own cursors. From the lowest bits:
//!
//! ```text
//! | size class: 2 | the node's cursor: 24 to 42 | fingerprint * masters + shard: the rest of 53 |
//! ```
//!
//! A node's cursor means something only to the process that made it, and no key is missed only if
//! no slot changes hands. The fingerprint covers both. If it does not fit, the scan starts over,
//! which repeats keys, as SCAN may. It then goes slot by slot, which no later change can undo:
//!
//! ```text
//! | the next slot: 14 | a constant: the rest of 53 |
//! ```

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::count::KeyStats;
use super::counting::FEW_KEYS;
use super::keys::{existing, visible_names};
use super::walk::{Page, Walk, read_from, scan_query, split_page};
use crate::cluster::{Hold, Node, Query, Survey};
use crate::execute::Context;
use crate::execute::checks::check_length;
use crate::keyspace::{SLOT_COUNT, Slot};
use crate::resp::{Reply, Request, RespWrite};

/// Clients that keep numbers as doubles round larger ones.
const CURSOR_BITS: u32 = 53;
const CLASS_BITS: u32 = 2;
const NODE_CURSOR_BITS: [u32; 4] = [24, 30, 36, 42];
/// The cursor of a scan by slots, at slot 0.
const BY_SLOTS: u64 = 0x73_6c6f_7473 * SLOT_COUNT as u64;
const DEFAULT_COUNT: usize = 10;
/// A page by slots costs surveys, so it looks at this many keys even if COUNT is less.
const LEAST_BY_SLOTS: usize = 500;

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

    fn encode(self, masters: &[Rc<Node>], version: u64) -> Option<u64> {
        let class = NODE_CURSOR_BITS.iter().position(|bits| self.node_cursor >> bits == 0)?;
        let (bits, count) = (NODE_CURSOR_BITS[class], masters.len() as u64);
        let mut hash = sha1_smol::Sha1::from(version.to_le_bytes());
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
    kind: Option<&'a [u8]>,
    others: Vec<&'a [u8]>,
}

impl<'a> Options<'a> {
    fn of(context: &Context, request: Request<'a>) -> Self {
        let (mut pattern, mut count, mut others) = (None, DEFAULT_COUNT, Vec::new());
        let mut kind = None;
        for index in (2..request.arg_count()).step_by(2) {
            match request.get(index + 1) {
                Some(value) if request.is(index, "match") => pattern = Some(value),
                value => others.extend([request.arg(index)].into_iter().chain(value)),
            }
            if request.is(index, "count") {
                count = request.integer(index + 1).unwrap_or_default() as usize;
            } else if request.is(index, "type") {
                kind = request.get(index + 1);
            }
        }
        let stored_pattern = context.names().scan_pattern(context.db, pattern);
        Self { pattern, stored_pattern, count, kind, others }
    }

    fn query(&self, node_cursor: u64) -> Query {
        scan_query(node_cursor, self.stored_pattern.as_deref(), &self.others)
    }
}

pub async fn scan(context: &Context, request: Request<'_>) -> Result<Reply, Reply> {
    let cursor = str::from_utf8(request.arg(1)).ok().and_then(|text| text.parse::<u64>().ok());
    let cursor = cursor.ok_or_else(|| Reply::error("ERR invalid cursor"))?;
    let options = Options::of(context, request);
    check_length(context, options.stored_pattern.as_deref().unwrap_or_default())?;
    let first = match cursor
        .checked_sub(start_by_slots(context))
        .filter(|slot| *slot < SLOT_COUNT as u64)
    {
        Some(slot) => slot as usize,
        None => match by_masters(context, &options, cursor).await? {
            Some(page) => return Ok(page),
            None => 0,
        },
    };
    by_slots(context, &options, first).await
}

/// A change of layout moves keys as a reshard does, and voids both kinds of cursor.
fn start_by_slots(context: &Context) -> u64 {
    BY_SLOTS + context.settings().in_force.renamings % 256 * SLOT_COUNT as u64
}

async fn survey(context: &Context) -> Result<Survey, Reply> {
    let mut survey = context.cluster().survey().await?;
    survey.version ^= context.settings().in_force.renamings;
    context.services().scanned_version.store(survey.version, Relaxed);
    Ok(survey)
}

/// `None` if going on in this way could miss a key.
async fn by_masters(
    context: &Context,
    options: &Options<'_>,
    mut cursor: u64,
) -> Result<Option<Reply>, Reply> {
    let (mut keys, mut hold) = (Vec::new(), Hold::new(context.cluster()));
    // The masters are asked for their slots only at the start, in doubt, and at the end.
    let (mut masters, mut wants_survey) = (context.cluster().masters(), cursor == 0);
    let (mut version, mut is_surveyed) = (context.services().scanned_version.load(Relaxed), false);
    loop {
        if std::mem::take(&mut wants_survey) {
            let survey = survey(context).await?;
            if survey.is_migrating {
                return Ok(None);
            }
            (masters, version, is_surveyed) = (survey.masters, survey.version, true);
        }
        let position = Position::decode(cursor, masters.len());
        let query = options.query(position.node_cursor);
        let page = match masters.get(position.shard) {
            Some(master) => Some(read_from(&context.plain_gateway(), master, &query).await),
            None => None,
        };
        let fits = cursor == 0 || position.encode(&masters, version) == Some(cursor);
        let (node_cursor, found) = match page {
            Some(Ok(page)) if fits => split_page(page)?,
            Some(Ok(_)) | None if is_surveyed => return Ok(None),
            obstacle => {
                if let Some(Err(refusal)) = obstacle {
                    hold.wait_for(&refusal).await?;
                }
                wants_survey = true;
                continue;
            }
        };
        keys.extend(visible_names(context, &found, options.pattern));
        let next = Position { shard: position.shard + usize::from(node_cursor == 0), node_cursor };
        if next.shard == masters.len() {
            let last = survey(context).await?;
            let is_complete = last.version == version && !last.is_migrating;
            return Ok(is_complete.then(|| page_reply(0, &keys)));
        }
        cursor = next
            .encode(&masters, version)
            .ok_or_else(|| Reply::refusal("a node's cursor is too large"))?;
        if node_cursor != 0 || keys.len() >= options.count {
            return Ok(Some(page_reply(cursor, &keys)));
        }
    }
}

async fn by_slots(
    context: &Context,
    options: &Options<'_>,
    mut next: usize,
) -> Result<Reply, Reply> {
    // A node judges the options, and whether the user may scan.
    context.plain_gateway().try_run_anywhere(&options.query(0)).await?;
    let found = RefCell::new(HashSet::new());
    let keep = async |Page { mut keys, .. }: Page| {
        keys.retain(|key| context.visible_name(key, options.pattern).is_some());
        let keys = existing(context, keys, options.kind).await?;
        found.borrow_mut().extend(keys);
        Ok(())
    };
    let survey = survey(context).await?;
    let stats = KeyStats::of_all(&context.plain_gateway(), &survey).await;
    let total: Option<u64> = stats.iter().map(|stats| Some(stats.as_ref()?.keys)).sum();
    let mut walk = Walk::new(context.plain_gateway(), survey, options.stored_pattern.clone());
    // Asking for each slot would cost far more than the keys.
    if total.is_some_and(|total| total <= FEW_KEYS) {
        walk.over((next as Slot..SLOT_COUNT as Slot).collect(), &keep).await?;
        next = SLOT_COUNT;
    }
    let (first, mut width, enough) = (next, 4, options.count.max(LEAST_BY_SLOTS));
    // The least stride is known only after a first read.
    while next < SLOT_COUNT && (walk.examined() < enough || next - first < walk.stride(0)) {
        let end = (next + walk.stride(width)).min(SLOT_COUNT);
        walk.over((next as Slot..end as Slot).collect(), &keep).await?;
        (next, width) = (end, (width * 4).min(SLOT_COUNT));
    }
    let keys = visible_names(context, &found.take(), None);
    let cursor = if next == SLOT_COUNT { 0 } else { start_by_slots(context) + next as u64 };
    Ok(page_reply(cursor, &keys))
}

fn page_reply(cursor: u64, keys: &[Bytes]) -> Reply {
    Reply::build(|out| {
        out.put_array(2);
        out.put_bulk(cursor.to_string());
        out.put_strings(keys);
    })
}
