//! Every command that a server lists is served or refused on purpose.

use slotmux::command::{CommandTable, Kind};
use slotmux::resp::Reply;

use crate::support::*;

const COMPATIBILITY: &str = include_str!("../../../docs/compatibility.md");

fn table_of(cluster: &Cluster) -> CommandTable {
    let mut socket = std::net::TcpStream::connect(cluster.address(0)).unwrap();
    std::io::Write::write_all(&mut socket, b"COMMAND\r\nQUIT\r\n").unwrap();
    let mut replies = Vec::new();
    std::io::Read::read_to_end(&mut socket, &mut replies).unwrap();
    let mut table = CommandTable::default();
    table.learn(&Reply::from_raw(replies.strip_suffix(b"+OK\r\n").unwrap().to_vec()));
    table
}

#[test]
fn no_command_is_left_undecided_or_refused_in_silence() {
    let table = table_of(&Cluster::start());
    assert!(table.all().len() > 300);
    let commands = || table.all().iter().filter(|command| !command.flags.container);
    let undecided: Vec<_> =
        commands().filter(|it| it.kind == Kind::Unlisted).map(|it| &it.name).collect();
    assert!(undecided.is_empty(), "add these to src/command/special.rs: {undecided:?}");

    let is_documented = |name: &str| {
        let name = name.to_uppercase().replace('|', " ");
        let family = name.split(' ').next().unwrap();
        [name.as_str(), family].iter().any(|name| COMPATIBILITY.contains(&format!("`{name}`")))
    };
    let refused = commands().filter(|command| matches!(command.kind, Kind::Refused(_)));
    let undocumented: Vec<_> =
        refused.map(|it| &it.name).filter(|name| !is_documented(name)).collect();
    assert!(undocumented.is_empty(), "add these to docs/compatibility.md: {undocumented:?}");
}
