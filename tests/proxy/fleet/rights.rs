//! A user that was set up for the previous release suffices for the fleet.

use super::*;

/// As `docs/security.md` gave them at 7578aee.
const RELEASED_RIGHTS: &str = "+hello +ping +info +command +config|get +client|setname +asking \
    +readonly +cluster|info +cluster|nodes +cluster|slots +cluster|myid +client|kill +acl|dryrun \
    +multi +exec +time +zadd +zrange +zremrangebyscore +pexpireat +scan +keys +dbsize +randomkey \
    +unlink +cluster|getkeysinslot +subscribe +psubscribe +ssubscribe +unsubscribe +punsubscribe \
    +sunsubscribe +pubsub +memory|usage +client|tracking +client|unblock +exists +xinfo +lpush \
    +rpush +llen +lrem +eval +wait +incr +del +type +zcard +xlen +set +expire +pexpire +persist \
    +pexpiretime +dump +restore +hset +hsetnx +hdel +hkeys +hmget +lmove +smove +rename +renamenx \
    +script|load +hget +hlen +hexists +hrandfield +function|list +function|dump +function|restore";

#[test]
fn members_rates_and_subscriber_counts_need_only_the_released_rights() {
    let cluster = Cluster::with_plan(ClusterPlan::default());
    cluster.on_every_node(format!("ACL SETUSER slotmux on >secret ~* &* -@all {RELEASED_RIGHTS}"));
    let settings = "cluster: {username: slotmux, password: secret, refresh: 500ms}\n\
        hot_keys: {threshold: 1000000, fleet_threshold: 50}";
    let [asker, killed] = [(); 2].map(|()| Proxy::with_config(&cluster, settings));
    wait_for_size(&asker, 2);

    let mut writers = [&asker, &killed].map(Proxy::client);
    eventually("the key is hot in total", || {
        hot_keys::load(&mut writers, "INCR a");
        let row = hot_keys::row(&asker);
        row["fleet_writes_per_second"].as_u64() > row["writes_per_second"].as_u64()
    });

    let _subscribers = [(&asker, 2), (&killed, 3)].map(|it| counts::subscribe(it.0, "news", it.1));
    assert_eq!(counts::count(&asker, "news"), 5);
    killed.kill();
    eventually("the dead proxy's clients have gone", || counts::count(&asker, "news") == 2);
    wait_for_size(&asker, 1);
    assert_eq!(page(&asker, "/fleet")["problem"], Json::Null);
}
