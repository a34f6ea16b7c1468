//! Which requests may see key names.

use std::net::IpAddr;

use hyper::HeaderMap;
use hyper::header::{FORWARDED, HOST};
use hyper::http::uri::Authority;

/// Whether the request was made on this host, and meant for it.
///
/// A loopback peer is not enough. A web page can point its own domain at 127.0.0.1 (DNS
/// rebinding), and a service mesh or reverse proxy relays other hosts' requests from there.
pub fn is_local(peer: IpAddr, headers: &HeaderMap) -> bool {
    let is_relayed = headers.contains_key(FORWARDED) || headers.contains_key("x-forwarded-for");
    is_loopback(peer)
        && !is_relayed
        && headers.get_all(HOST).iter().all(|host| names_loopback(host.as_bytes()))
}

fn names_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    })
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_local_with(peer: &str, host: &str) -> bool {
        is_local(peer.parse().unwrap(), &HeaderMap::from_iter([(HOST, host.parse().unwrap())]))
    }

    #[test]
    fn both_the_peer_and_the_host_header_must_be_loopback() {
        for host in ["localhost", "LOCALHOST:9379", "127.0.0.1:9379", "[::1]:9379"] {
            for peer in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
                assert!(is_local_with(peer, host), "{peer} {host}");
            }
            assert!(!is_local_with("192.0.2.1", host), "{host}");
        }
        for host in ["", "example.com", "localhost.example.com", "127.0.0.1.example", "192.0.2.1"] {
            assert!(!is_local_with("127.0.0.1", host), "{host}");
        }
    }
}
