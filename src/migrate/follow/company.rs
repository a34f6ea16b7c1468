//! Who else is connected to an end, by its masters' CLIENT LIST.

use std::collections::BTreeSet;

use super::super::error::Error;
use super::end::End;
use crate::cluster::Identity;

pub const FOLLOWER: &str = "slotmux-follower";
/// A client is taken to be at work if it has sent a command in as many seconds. The server rounds.
const RECENT_SECONDS: u64 = 1;
/// A follower's connection with more unread bytes than this endangers the server's keys.
const MOST_UNREAD: u64 = 4 << 20;

#[derive(Default)]
pub struct Company {
    /// The ids of the proxies.
    pub proxies: BTreeSet<String>,
    /// The address of a proxy that is too old to have an id.
    pub older_proxy: Option<String>,
    pub other_follower: Option<String>,
    /// Clients other than proxies: whether any is at work, and one whose latest command wrote.
    pub has_busy_client: bool,
    pub writer: Option<String>,
    /// This process does not read what a server sends it.
    pub is_lagging: bool,
    /// A master does not list its clients.
    pub is_unknown: bool,
}

impl Company {
    pub async fn of(end: &End) -> Result<Self, Error> {
        let mut company = Self::default();
        for listing in end.on_masters(&["CLIENT", "LIST"]).await? {
            company.is_unknown |= listing.is_error();
            let text = listing.into_result().map(|it| it.text()).unwrap_or_default();
            text.lines().for_each(|line| company.add(end, line));
        }
        Ok(company)
    }

    fn add(&mut self, end: &End, line: &str) {
        let field = |name| {
            let mut fields = line.split(' ');
            fields.find_map(|it| it.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
        };
        let (address, flags, number) =
            (field("addr"), field("flags"), |name| field(name).parse().unwrap_or(0u64));
        match field("name").split_once(':').unwrap_or((field("name"), "")) {
            (_, id) if id == Identity::own().id => {
                self.is_lagging |= flags.contains('t') && number("omem") > MOST_UNREAD
            }
            (Identity::PROXY, "") => self.older_proxy = Some(address.into()),
            (Identity::PROXY, id) => drop(self.proxies.insert(id.into())),
            (FOLLOWER, _) => self.other_follower = Some(address.into()),
            (Identity::TOOL, _) => {}
            // Replicas, a master, and the connections of a slot migration.
            _ if flags.contains(['S', 'M', 'g', 'o', 'E', 'i']) => {}
            _ if number("idle") <= RECENT_SECONDS || flags.contains('b') => {
                self.has_busy_client = true;
                let command = end.gateway.cluster.view().commands.named(field("cmd"));
                if command.is_some_and(|it| it.may_change_keys()) {
                    self.writer =
                        Some(format!("{address} (its latest command was {})", field("cmd")));
                }
            }
            _ => {}
        }
    }
}
