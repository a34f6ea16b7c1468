//! XREAD and XREADGROUP over streams in several slots.

use super::{blocked, wait_for_waiters};
use crate::support::*;

#[test]
fn replies_and_errors_keep_the_order_of_the_request() {
    compare_script(
        "XADD a 1-1 f v \n XADD b 2-1 f v \n XADD {a}2 3-1 f v \n XADD {a}2 3-2 f v \n SET c text
         XREAD COUNT 1 STREAMS {a}2 nothing b a 0 0 0 0 \n XREAD STREAMS a b $ $
         XREAD BLOCK 0 STREAMS b a a 0 5 0 \n XREAD BLOCK 1 STREAMS a b $ $
         XREAD STREAMS a c {a}2 0 0 bad \n XREAD STREAMS a b {a}2 c 0 0 bad 0
         XREAD BLOCK x STREAMS a b 0 0 \n XREAD BLOCK 0 STREAMS a c $ $ \n XREAD STREAMS a b > >
         XREAD STREAMS a b a 5 0 0 \n XREAD NOACK STREAMS a b 0 0 \n XREAD COUNT x STREAMS a b 0 0",
    );
}

#[test]
fn a_group_read_that_fails_delivers_nothing() {
    compare_script(
        "XADD a 1-1 f v \n XADD b 2-1 f v \n XGROUP CREATE a streams 0
         XREADGROUP GROUP streams block STREAMS a b > > \n XGROUP CREATE b streams 0
         XREADGROUP GROUP streams block STREAMS a b > bad \n XPENDING a streams
         XREADGROUP GROUP streams block BLOCK 0 STREAMS a b > > \n XPENDING a streams
         XREADGROUP GROUP streams block BLOCK 1 NOACK STREAMS a b > >
         XREADGROUP GROUP streams other BLOCK 0 STREAMS a b 0 >",
    );
}

#[test]
fn an_entry_wakes_every_plain_reader_and_the_first_of_each_group() {
    let cluster = Cluster::start();
    let proxy = Proxy::launcher(&cluster).workers(2).start();
    let mut producer = proxy.client();
    producer.pipeline(["XADD b 1-1 f old", "XGROUP CREATE a g $ MKSTREAM", "XGROUP CREATE b g $"]);
    let commands = [
        "XREAD BLOCK 0 STREAMS a b $ $",
        "XREAD BLOCK 0 STREAMS c b $ 1-1",
        "XREADGROUP GROUP g first BLOCK 0 STREAMS a b > >",
        "XREADGROUP GROUP g second BLOCK 0 STREAMS a b > >",
        "XREAD BLOCK 0 STREAMS a b $ 2-1",
    ];
    let mut readers: Vec<_> =
        (1..).zip(commands).map(|(number, command)| blocked(&proxy, number, command)).collect();
    for (id, woken, still_waiting) in [("2-1", 0..3, 2), ("3-1", 3..5, 0)] {
        producer.ok(["XADD", "b", id, "f", "new"]);
        let expected = producer.call(format!("XREAD STREAMS b {}", id.replace("-1", "-0")));
        readers[woken].iter_mut().for_each(|reader| assert_eq!(reader.reply(), expected));
        wait_for_waiters(&proxy, still_waiting);
    }
}

#[test]
fn a_reader_outwaits_a_change_of_type_but_a_group_does_not() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut producer = proxy.client();
    producer.pipeline(["XGROUP CREATE a g $ MKSTREAM", "XGROUP CREATE b g $ MKSTREAM"]);
    let mut reader = blocked(&proxy, 1, "XREAD BLOCK 0 STREAMS a {a}2 b $ $ $");
    let mut consumer = blocked(&proxy, 2, "XREADGROUP GROUP g me BLOCK 0 STREAMS a b > >");
    producer.ok("SET a text");
    assert!(consumer.reply().is_error());
    producer.ok("XADD {a}2 1-1 f v");
    assert_eq!(reader.reply(), producer.call("XREAD STREAMS {a}2 0"));
}

#[test]
fn streams_that_a_migration_has_torn_apart_are_read_at_once() {
    let both = Differential::start();
    let mut pair = both.connect(Protocol::Resp3);
    pair.check_script("XADD {a}1 1-1 f v \n XADD {a}2 2-1 f v \n XADD b 3-1 f v");
    both.cluster.begin_migration(slot_of("a"), 1).migrate_keys(["{a}2"]);
    pair.check("XREAD STREAMS {a}2 b {a}1 {a}3 0 0 0 0");
}

#[test]
#[ignore = "needs Redis 8.4 or later"]
fn pending_entries_are_claimed_when_they_fall_due_on_redis_8() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline(["XGROUP CREATE a g $ MKSTREAM", "XGROUP CREATE b g $ MKSTREAM"]);
    client.pipeline(["XADD b 1-1 f v", "XREADGROUP GROUP g slow STREAMS b >"]);
    // Neither of those ahead of it has any use for the entry.
    let _plain = blocked(&proxy, 1, "XREADGROUP GROUP g plain BLOCK 0 STREAMS a b > >");
    let _patient = blocked(&proxy, 2, "XREADGROUP GROUP g p CLAIM 900000 BLOCK 0 STREAMS a b > >");
    client.ok("XCLAIM b g slow 0 1-1");
    let reply = client.ok("XREADGROUP GROUP g c CLAIM 300 BLOCK 3000 STREAMS a b > >");
    assert_eq!(reply.items()[0].items()[1].items()[0].items()[0], "1-1");
}

#[test]
fn a_waiting_consumer_learns_of_changes_to_its_group() {
    let cluster = Cluster::start();
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    client.pipeline(["XADD b 1-1 f v", "XGROUP CREATE a g $ MKSTREAM", "XGROUP CREATE b g $"]);
    let read = "XREADGROUP GROUP g me BLOCK 4000 STREAMS a b > >";
    for (change, is_error) in [("XGROUP SETID b g 0", false), ("XGROUP DESTROY b g", true)] {
        let reads = cluster.calls_on(0, "xreadgroup");
        let mut consumer = blocked(&proxy, 1, read);
        eventually("it is waiting", || cluster.calls_on(0, "xreadgroup") >= reads + 3);
        client.ok(change);
        let reply = consumer.reply();
        assert!(!reply.is_nil() && reply.is_error() == is_error, "{change}: {reply:?}");
    }
}

#[test]
fn a_consumer_is_told_when_a_node_may_have_handed_out_entries() {
    let cluster = Cluster::start();
    let relay = cluster.put_behind_relay(2);
    let proxy = Proxy::start(&cluster);
    let mut client = proxy.client();
    for key in ["a", "b"] {
        client.pipeline([format!("XADD {key} 1-1 f v"), format!("XGROUP CREATE {key} g 0")]);
    }
    relay.drop_reply_to("\r\n>\r\n");
    let reply = client.call("XREADGROUP GROUP g me NOACK STREAMS a b > >");
    assert!(reply.error().contains("outcome is unknown"), "{reply:?}");
}
