//! Checks promises 1 to 4 on a finished history.

use super::cluster::Keys;

/// A request, or one slot's part of a fan-out.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub request: u8,
    pub slot: usize,
    /// None for a message.
    pub keys: Keys,
    pub is_write: bool,
    pub answer: Option<Answer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    /// The reply is that of the run at this moment.
    Ran(u32),
    Unknown,
    WouldReorder,
    GaveUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    Replies,
    Order,
    AtMostOnce,
    /// Resharding costs no error.
    NoLeaks,
}

/// Each request has one reply, which carries its number, in order.
pub fn replies(output: &[u8], requests: u8) -> Result<(), Promise> {
    let lines = output.split_inclusive(|byte| *byte == b'\n');
    let numbers = lines.map(|line| line.iter().copied().find(u8::is_ascii_digit));
    numbers.eq((0..requests).map(|it| Some(b'0' + it))).then_some(()).ok_or(Promise::Replies)
}

/// For a history without faults. The model gives up at random, as if `cluster.hold` had passed.
pub fn no_errors(parts: &[Option<Part>]) -> Result<(), Promise> {
    let has_failed = |it: &Part| matches!(it.answer, Some(Answer::Unknown | Answer::WouldReorder));
    if parts.iter().flatten().any(has_failed) { Err(Promise::NoLeaks) } else { Ok(()) }
}

/// `log` has the parts in the order in which the nodes ran them. A migration splits a slot, so
/// only without one are the writes of a slot in order.
pub fn effects(parts: &[Option<Part>], log: &[usize], has_migrated: bool) -> Result<(), Promise> {
    let mut earlier = Vec::<(Part, u32)>::new();
    for (index, part) in parts.iter().enumerate() {
        let Some(part) = *part else { continue };
        let mut runs = (1..).zip(log).filter(|(_, it)| **it == index).map(|(moment, _)| moment);
        let moment = match (part.is_write, part.answer, runs.next(), runs.next()) {
            (false, Some(Answer::Ran(moment)), ..) => moment,
            (true, Some(Answer::Ran(_) | Answer::Unknown), Some(moment), None) => moment,
            (true, _, Some(_), _) | (true, Some(Answer::Ran(_)), ..) => {
                return Err(Promise::AtMostOnce);
            }
            _ => continue,
        };
        let must_precede = |other: &Part| match (part.keys, other.keys) {
            (0, 0) => other.slot == part.slot,
            (0, _) => other.is_write,
            (_, 0) => false,
            _ => {
                other.slot == part.slot
                    && (other.keys & part.keys != 0
                        || other.is_write && part.is_write && !has_migrated)
            }
        };
        if earlier.iter().any(|(other, then)| *then > moment && must_precede(other)) {
            return Err(Promise::Order);
        }
        earlier.push((part, moment));
    }
    Ok(())
}
