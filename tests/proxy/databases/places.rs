//! The ways in which a database can be stored, for running one scenario in each.

use crate::support::*;

/// Database 0 is partly pinned, 1 not at all, 2 wholly, and 3 partly.
pub const PINS: &str = r#"
keyspace:
  pins:
    - {name: jobs, prefixes: ["job:", "it's \"odd\\]]\n"]}
    - {name: whole, database: 2}
    - {name: part, database: 3, prefixes: ["job:", "{a}", "{b}"]}
"#;

pub const PARTLY_PINNED: u32 = 0;
pub const NUMBERED: u32 = 1;
pub const PINNED: u32 = 2;
pub const NUMBERED_AND_PARTLY_PINNED: u32 = 3;
pub const EVERYWHERE: [u32; 4] = [PARTLY_PINNED, NUMBERED, PINNED, NUMBERED_AND_PARTLY_PINNED];
/// Where all keys that start with `job:` share a slot.
pub const WITH_PINNED_JOBS: [u32; 3] = [PARTLY_PINNED, PINNED, NUMBERED_AND_PARTLY_PINNED];

/// Runs the scenario under [`PINS`] in each of the databases, in RESP2 and RESP3, and compares
/// what it leaves in every database.
#[track_caller]
pub fn compare_in(databases: &[u32], scenario: impl Fn(&mut Pair)) {
    let both = Differential::with_config(PINS);
    for database in databases {
        both.compare(|pair| {
            println!("in database {database}");
            pair.check(format!("SELECT {database}"));
            scenario(pair);
            let mut inspector = both.connect(pair.protocol);
            for other in 1..=4 {
                inspector.check(format!("SELECT {other}"));
                inspector.check_data();
            }
        });
    }
}

/// [`compare_script`], and the same again in a numbered database and in pins.
#[track_caller]
pub fn compare_script_everywhere(script: &str) {
    compare_script(script);
    compare_in(&[NUMBERED, PINNED, NUMBERED_AND_PARTLY_PINNED], |pair| pair.check_script(script));
}

#[track_caller]
pub fn client_in(proxy: &Proxy, database: u32) -> Client {
    let mut client = proxy.client();
    client.ok(format!("SELECT {database}"));
    client
}
