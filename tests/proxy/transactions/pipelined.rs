//! Transactions of one slot that travel like plain commands.

use crate::support::*;

fn transactions(count: i64) -> impl Iterator<Item = String> {
    (1..=count).flat_map(|n| {
        [
            "MULTI".into(),
            format!("RPUSH {{a}}list {n}"),
            "INCR a".into(),
            "EXEC".into(),
            format!("RPUSH {{a}}list -{n}"),
        ]
    })
}

#[test]
fn they_reach_the_node_together() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let (mut client, mut node) = (proxy.client(), cluster.client_for("a"));
    let mut reads =
        || node.ok("INFO stats").field("total_reads_processed").unwrap().parse::<u64>().unwrap();
    client.ok("SET a 0");
    let before = reads();
    let replies =
        client.pipeline((0..500).flat_map(|_| ["MULTI", "INCR a", "EXPIRE a 60", "EXEC"]));
    assert_eq!(replies[1999].items()[0], 500);
    let count = reads() - before;
    assert!(count < 250, "{count} reads");
}

#[test]
fn they_run_once_and_in_order_while_their_slot_moves() {
    let cluster = Cluster::start();
    let (proxy, count) = (Proxy::start(&cluster), 3000);
    let mut client = proxy.client();
    client.ok("SELECT 1");
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| client.pipeline(transactions(count)));
        for to in
            cluster.masters().into_iter().cycle().take_while(|_| !writer.is_finished()).take(12)
        {
            if cluster.owner_of_key("a") != to {
                cluster.move_slot(slot_of("a"), to);
            }
        }
        assert_eq!(writer.join().unwrap().iter().find(|it| it.is_error()), None);
    });
    let expected = Vec::from_iter((1..=count).flat_map(|n| [n.to_string(), (-n).to_string()]));
    assert_eq!(client.ok("LRANGE {a}list 0 -1").texts(), expected);
}

#[test]
fn their_errors_name_the_clients_own_keys() {
    compare_script(
        "SELECT 1
        MULTI
        XADD s 1-1 a b
        XGROUP SETID s missing 0
        INCR s
        EXEC",
    );
}
