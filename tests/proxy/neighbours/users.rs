//! What logging in costs the nodes.

use super::*;

#[test]
fn a_user_that_takes_any_password_has_few_connections() {
    let cluster = Cluster::start();
    cluster.on_every_node("ACL SETUSER anyone on nopass ~* +@all");
    cluster.on_every_node("ACL SETUSER guarded on >secret ~* +@all");
    let proxy = Proxy::with_config(&cluster, "clients: {auth: cluster}");
    let log_in = |user, number| {
        let mut client = proxy.client();
        (client.call(format!("AUTH {user} password-{number}")), client)
    };
    let mut clients: Vec<_> = (0..100).map(|number| log_in("anyone", number).1).collect();
    clients.iter_mut().for_each(|client| drop(client.ok("INCR a")));
    assert!(statistic(&cluster, "connected_clients") < 40);
    assert!((0..30).all(|number| log_in("guarded", number).0.error().starts_with("WRONGPASS")));
}
