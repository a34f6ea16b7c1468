//! What a key's owner is asked about its value before that is spread.

use super::entry::Obstacle;
use super::warranty::Warranty;
use crate::resp::Reply;

/// What an element of a collection is taken to occupy where only their number is known.
const ELEMENT_SIZE: usize = 64;

/// Roughly the bytes that the value takes; `None` if the key is missing.
pub async fn size(warranty: &Warranty) -> Result<Option<usize>, Obstacle> {
    let key = &*warranty.key;
    let refusal = match warranty.ask(&[b"MEMORY", b"USAGE", key]).await {
        Ok(size) => return Ok(size.as_integer().map(|size| size as usize)),
        Err(refusal) => refusal,
    };
    // Some managed services have no MEMORY command.
    let (count, each): (&[u8], _) = match warranty.ask(&[b"TYPE", key]).await?.as_bytes() {
        Some(b"none") => return Ok(None),
        Some(b"string") => (b"STRLEN", 1),
        Some(b"hash") => (b"HLEN", ELEMENT_SIZE),
        Some(b"list") => (b"LLEN", ELEMENT_SIZE),
        Some(b"set") => (b"SCARD", ELEMENT_SIZE),
        Some(b"zset") => (b"ZCARD", ELEMENT_SIZE),
        Some(b"stream") => (b"XLEN", ELEMENT_SIZE),
        _ => return Err(refusal),
    };
    let count = warranty.ask(&[count, key]).await?.as_integer().unwrap_or(0);
    Ok(Some((count as usize).saturating_mul(each)))
}

/// The milliseconds until the first field expires, if the key is a hash that has such fields.
pub async fn first_field_expiry(warranty: &Warranty) -> Result<Option<i64>, Obstacle> {
    let (spreader, key) = (&warranty.spreader, &*warranty.key);
    if spreader.cluster().view().commands.named("hpttl").is_none()
        || warranty.ask(&[b"TYPE", key]).await?.as_bytes() != Some(b"hash")
    {
        return Ok(None);
    }
    let length = warranty.ask(&[b"HLEN", key]).await?.as_integer().unwrap_or(0);
    if length as usize > spreader.settings().hot_keys.max_value / ELEMENT_SIZE {
        return Err(Obstacle::TooLarge);
    }
    let fields: Vec<_> = warranty.ask(&[b"HKEYS", key]).await?.elements().collect();
    if fields.is_empty() {
        return Ok(None);
    }
    let count = fields.len().to_string();
    let mut question = vec![b"HPTTL", key, b"FIELDS", count.as_bytes()];
    question.extend(fields.iter().filter_map(Reply::as_bytes));
    let times = warranty.ask(&question).await?;
    Ok(times.elements().filter_map(|left| left.as_integer()).filter(|left| *left >= 0).min())
}
