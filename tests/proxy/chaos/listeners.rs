//! Subscribers that write down all they hear, and subscribe anew when they are disconnected.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::clients::Stage;
use super::history::Subscription;
use super::workloads::{Keys, Workload};
use crate::support::*;

/// What the nodes need for the two kinds that listen to keys.
pub const NOTIFICATIONS: [&str; 2] = ["--notify-keyspace-events", "KEg$"];
/// Stands for the operation in the tokens that follow the last real ones.
const FAREWELL: &str = "farewell@";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Channels,
    Pattern,
    ShardChannels,
    KeyEvents,
    KeyspacePattern,
}

use Kind::*;

pub const KINDS: [Kind; 5] = [Channels, Pattern, ShardChannels, KeyEvents, KeyspacePattern];

impl Kind {
    /// The workload that it listens to.
    fn source(self) -> Workload {
        match self {
            Channels | Pattern => Workload::Publisher,
            ShardChannels => Workload::ShardPublisher,
            KeyEvents | KeyspacePattern => Workload::Notifier,
        }
    }

    fn subscribe(self, topics: &[String]) -> Command {
        let family = topics[0].rsplit_once(':').unwrap().0;
        match self {
            Channels => Command::new("SUBSCRIBE").args(topics),
            Pattern => format!("PSUBSCRIBE {family}:*").into(),
            ShardChannels => Command::new("SSUBSCRIBE").args(topics),
            KeyEvents => "SUBSCRIBE __keyevent@0__:set".into(),
            KeyspacePattern => format!("PSUBSCRIBE __keyspace@0__:{{{family}:*").into(),
        }
    }

    /// `None` for the events of other clients' keys. Any event of a key counts, so that one which
    /// a migration makes up shows as a repetition.
    fn token_in(self, message: &[Value], topics: &[String]) -> Option<String> {
        let [.., channel, payload] = message else { panic!("{message:?} is no message") };
        let key = match self {
            KeyEvents => payload.text(),
            KeyspacePattern => channel.text(),
            _ => return Some(payload.text()),
        };
        let (start, token) = key.split_once('}')?;
        topics.iter().any(|topic| start.ends_with(topic)).then(|| token.to_owned())
    }
}

impl Stage {
    /// Listens through one of the proxies until the stage is over and all has been heard.
    pub fn listen(&self, kind: Kind, place: usize, keys: Keys, mut rng: Rng) -> Vec<Subscription> {
        let mut subscriptions = Vec::new();
        while !self.is_over.load(Relaxed) {
            let mut socket = self.proxies.read().unwrap()[place].client();
            if rng.bool() || socket.try_call("HELLO 3").is_ok() {
                subscriptions.extend(hear_out(socket, kind, keys.of(kind.source(), 0)));
            }
            thread::sleep(Duration::from_millis(20));
        }
        subscriptions
    }

    /// Tells the subscribers of every topic that nothing more will come.
    pub fn bid_farewell(&self, keys: Keys) {
        let mut client = self.proxies.read().unwrap()[0].client();
        for source in [Channels, ShardChannels, KeyEvents].map(Kind::source) {
            for topic in keys.of(source, 0) {
                client.ok(source.announcement(&topic, &format!("{FAREWELL}{topic}")));
            }
        }
    }
}

/// `None` if the subscription was never confirmed.
fn hear_out(mut socket: Client, kind: Kind, topics: Vec<String>) -> Option<Subscription> {
    socket.try_send_raw(&kind.subscribe(&topics).encode()).ok()?;
    let mut unconfirmed = if matches!(kind, Channels | ShardChannels) { topics.len() } else { 1 };
    let (mut since, mut was_closed) = (Instant::now(), false);
    let (mut tokens, mut farewells) = (Vec::new(), HashSet::new());
    while farewells.len() < topics.len() {
        match socket.try_push() {
            Ok(error) if error.is_error() && unconfirmed > 0 => return None,
            Ok(frame) if frame.items()[0].text().ends_with("message") => {
                match kind.token_in(frame.items(), &topics) {
                    Some(token) if token.starts_with(FAREWELL) => drop(farewells.insert(token)),
                    token => tokens.extend(token),
                }
            }
            Ok(frame) => {
                assert!(unconfirmed > 0, "a subscriber of {kind:?} was sent {frame:?}");
                (unconfirmed, since) = (unconfirmed - 1, Instant::now());
            }
            Err(error) => {
                was_closed = error.kind() != ErrorKind::WouldBlock;
                break;
            }
        }
    }
    let time = since..=Instant::now();
    (unconfirmed == 0).then_some(Subscription { kind, topics, time, was_closed, tokens })
}
