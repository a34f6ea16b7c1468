//! A standalone server, described as a cluster of one node.

use super::connection::Connection;
use crate::config::Address;

pub(super) const ID_START: &str = "server:";

/// What the server would answer to CLUSTER NODES.
pub(super) fn node_line(address: &Address) -> String {
    let Address { host, port } = address;
    format!("{ID_START}{address} {host}:{port}@0 myself,master - 0 0 0 connected 0-16383")
}

impl Connection {
    /// Selects the server's last database, and returns its number. CONFIG is often denied.
    pub async fn select_last_database(&mut self) -> std::io::Result<u32> {
        const USUAL: [u32; 2] = [15, 16];
        let (mut valid, mut invalid, mut guesses) = (0, 1 << 31, USUAL.into_iter());
        while valid + 1 < invalid {
            let guess = guesses.next().filter(|guess| *guess < invalid);
            let guess = guess.unwrap_or(u32::midpoint(valid, invalid));
            let reply = self.call(&["SELECT", &guess.to_string()]).await?;
            if reply.is_error_of("BUSY") || reply.is_error_of("LOADING") {
                return Err(std::io::Error::other(reply.text()));
            }
            *(if reply.is_error() { &mut invalid } else { &mut valid }) = guess;
        }
        Ok(valid)
    }
}
