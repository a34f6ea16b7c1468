//! Which settings can change while the proxy runs.

use super::Settings;

impl Settings {
    /// Undoes the changes in `new` that need a restart, and returns their keys.
    pub fn keep_fixed_keys(&self, new: &mut Settings) -> Vec<&'static str> {
        let mut undone = Vec::new();
        macro_rules! keep {
            ($($field:ident).+) => {
                if new.$($field).+ != self.$($field).+ {
                    new.$($field).+.clone_from(&self.$($field).+);
                    undone.push(stringify!($($field).+));
                }
            };
        }
        // A move to `auth: cluster` drops the password, which must not leave the proxy open.
        if new.clients.auth != self.clients.auth {
            new.clients.password.clone_from(&self.clients.password);
        }
        new.in_force.clone_from(&self.in_force);
        // Only a switch changes where the keys are. A source that it has left, or led to, needs nothing.
        match (&mut new.in_force.server, &new.source) {
            (Some(served), Some(source)) if served.address == source.address => {
                served.clone_from(source)
            }
            (None, None) => {}
            _ => keep!(source),
        }
        keep!(listen);
        keep!(admin);
        keep!(workers);
        keep!(log.format);
        if new.cluster.tls.is_some() != self.cluster.tls.is_some() {
            keep!(cluster.tls);
        }
        keep!(clients.auth);
        if new.clients.tls.is_some() != self.clients.tls.is_some() {
            keep!(clients.tls);
        }
        keep!(clients.socket_mode);
        keep!(keyspace.databases);
        // Pins that are only listed in another order store keys under the same names.
        if new.keyspace.names.fingerprint() != self.keyspace.names.fingerprint() {
            undone.push("keyspace.pins");
        }
        new.keyspace.names.clone_from(&self.keyspace.names);
        keep!(hot_keys.mode);
        undone
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parsed;

    #[test]
    fn fixed_keys_are_named_and_keep_their_values() {
        let old = parsed("clients: {password: old}");
        let mut new = parsed(
            "{listen: 1, admin: off, workers: 99, log: {format: json}, cluster: {tls: {}},
              clients: {auth: cluster, tls: {cert_file: c, key_file: k}, socket_mode: 600, max: 5},
              keyspace: {databases: 2, pins: [{name: all}]}, hot_keys: {mode: cache}}",
        );
        assert_eq!(
            old.keep_fixed_keys(&mut new).join(" "),
            "listen admin workers log.format cluster.tls clients.auth clients.tls \
             clients.socket_mode keyspace.databases keyspace.pins hot_keys.mode"
        );
        assert_eq!(new, parsed("clients: {password: old, max: 5}"));
    }

    #[test]
    fn passwords_and_certificates_change_while_running() {
        let old = parsed("cluster: {password: a, tls: {ca_file: a}}\nclients: {password: a}");
        let new = parsed("cluster: {password: b, tls: {ca_file: b}}\nclients: {password: b}");
        let mut reloaded = new.clone();
        assert!(old.keep_fixed_keys(&mut reloaded).is_empty());
        assert_eq!(reloaded, new);
    }

    #[test]
    fn reordering_pins_needs_no_restart() {
        let old = parsed("keyspace: {pins: [{name: a}, {name: b, database: 1}]}");
        let mut new = parsed("keyspace: {pins: [{name: b, database: 1}, {name: a}]}");
        assert!(old.keep_fixed_keys(&mut new).is_empty());
    }
}
