//! Answers as a Sentinel whose master is the address that the client has reached.

use crate::client::socket::Peer;
use crate::command::Sentinel;
use crate::resp::{Protocol, Reply, Request, RespWrite};

pub fn answer(
    question: Sentinel,
    request: Request<'_>,
    name: &str,
    peer: &Peer,
    protocol: Protocol,
) -> Reply {
    let Peer::Tcp { local, .. } = peer else {
        return Reply::refusal("a Sentinel names its master by host and port, so connect over TCP");
    };
    let (ip, port) = (local.ip().to_canonical().to_string(), local.port().to_string());
    let id = sha1_smol::Sha1::from(format!("{name} {local}")).digest().to_string();
    let put_master = |out: &mut Vec<u8>| {
        let fields = [
            ("name", name),
            ("ip", &ip),
            ("port", &port),
            ("runid", &id),
            ("flags", "master"),
            ("role-reported", "master"),
            ("config-epoch", "0"),
            ("num-slaves", "0"),
            // Libraries can be set to distrust a Sentinel that knows of too few others.
            ("num-other-sentinels", "2"),
            ("quorum", "2"),
            ("down-after-milliseconds", "30000"),
            ("failover-timeout", "180000"),
            ("parallel-syncs", "1"),
        ];
        out.put_map(protocol, fields.len());
        fields.into_iter().flat_map(<[_; 2]>::from).for_each(|text| out.put_bulk(text));
    };
    let is_unknown = request.get(2).is_some_and(|asked| asked != name.as_bytes());
    Reply::build(|out| match question {
        Sentinel::Address if is_unknown => out.put_null_array(protocol),
        _ if is_unknown => out.put_line(b'-', b"ERR No such master with that name"),
        Sentinel::Address => out.put_strings(&[&ip, &port]),
        Sentinel::Master => put_master(out),
        Sentinel::Masters => {
            out.put_array(1);
            put_master(out);
        }
        Sentinel::Others => out.put_array(0),
        Sentinel::MyId => out.put_bulk(&id),
        Sentinel::CheckQuorum => {
            out.put_line(b'+', b"OK the cluster replaces its masters by itself")
        }
    })
}
