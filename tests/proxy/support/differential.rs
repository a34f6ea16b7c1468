//! The same commands go to the proxy and to a real standalone server, which defines what is right.

use super::{Client, Cluster, Command, Escaped, Protocol, Proxy, Server, Value};

/// [`Differential::compare`] with the default settings.
#[track_caller]
pub fn compare(scenario: impl Fn(&mut Pair)) {
    Differential::start().compare(scenario);
}

/// [`compare`] for a scenario that is one command per line, and the same again on atomic keys.
#[track_caller]
pub fn compare_script(script: &str) {
    compare(|pair| pair.check_script(script));
    println!("with keyspace.atomic");
    Differential::atomic().compare(|pair| pair.check_script(script));
}

pub struct Differential {
    pub proxy: Proxy,
    pub cluster: Cluster,
    pub oracle: Server,
}

impl Differential {
    pub fn start() -> Self {
        let cluster = Cluster::start();
        Self::new(Proxy::start(&cluster), cluster)
    }

    pub fn with_config(yaml: &str) -> Self {
        let cluster = Cluster::start();
        Self::new(Proxy::with_config(&cluster, yaml), cluster)
    }

    pub fn atomic() -> Self {
        let both = Self::with_config("keyspace: {atomic: all}");
        both.proxy.wait_for_metric("slotmux_atomic_in_force", &[], 1);
        both
    }

    pub fn new(proxy: Proxy, cluster: Cluster) -> Self {
        Self { proxy, cluster, oracle: Server::start(&[]).expect("a standalone server") }
    }

    /// A new connection to each side.
    pub fn connect(&self, protocol: Protocol) -> Pair {
        Pair {
            proxied: self.proxy.client().speaking(protocol),
            oracle: Client::of_server(&self.oracle).speaking(protocol),
            protocol,
        }
    }

    /// Runs the scenario in RESP2 and then in RESP3, each time from an empty data set, and
    /// compares the data that it leaves in database 0.
    #[track_caller]
    pub fn compare(&self, scenario: impl Fn(&mut Pair)) {
        for protocol in Protocol::BOTH {
            scenario(&mut self.connect(protocol));
            let mut inspector = self.connect(protocol);
            inspector.check_data();
            inspector.check("FLUSHALL");
        }
    }
}

/// One client of the proxy and its twin on the standalone server.
pub struct Pair {
    pub proxied: Client,
    pub oracle: Client,
    pub protocol: Protocol,
}

impl Pair {
    /// Asserts that both sides give the same reply, and returns it.
    #[track_caller]
    pub fn check(&mut self, command: impl Into<Command>) -> Value {
        self.check_pipeline([command]).remove(0)
    }

    /// Checks each line of `script` in turn.
    #[track_caller]
    pub fn check_script(&mut self, script: &str) {
        for line in script.lines().filter(|line| !line.trim().is_empty()) {
            self.check(line);
        }
    }

    #[track_caller]
    pub fn check_pipeline(
        &mut self,
        commands: impl IntoIterator<Item: Into<Command>>,
    ) -> Vec<Value> {
        let commands: Vec<Command> = commands.into_iter().map(Into::into).collect();
        self.proxied.send_all(&commands);
        self.oracle.send_all(&commands);
        let mut replies = Vec::new();
        for command in &commands {
            replies.push(self.check_reply_to(command));
        }
        replies
    }

    /// Sends a command to both sides without waiting, as for one that blocks.
    #[track_caller]
    pub fn send(&mut self, command: impl Into<Command>) {
        let command = command.into();
        self.proxied.send(&command);
        self.oracle.send(&command);
    }

    /// Compares the next reply, which answers a command that was sent earlier.
    #[track_caller]
    pub fn check_reply_to(&mut self, command: impl Into<Command>) -> Value {
        let command = command.into();
        let expected = canonical(&command, self.oracle.reply());
        let actual = match self.proxied.try_reply() {
            Ok(reply) => canonical(&command, reply),
            Err(error) => panic!("no reply to {command:?}, expected {expected:?}: {error}"),
        };
        let protocol = self.protocol;
        assert_eq!(actual, expected, "{command:?} in {protocol:?}; the proxy is on the left");
        actual
    }

    /// Compares the next [`Client::push`].
    #[track_caller]
    pub fn check_push(&mut self) -> Value {
        let (expected, actual) = (self.oracle.push(), self.proxied.push());
        assert_eq!(actual, expected, "a push in {:?}; the proxy is on the left", self.protocol);
        actual
    }

    /// Sends bytes as they are, and compares the next `count` replies exactly.
    #[track_caller]
    pub fn check_raw(&mut self, bytes: &[u8], count: usize) -> Vec<Value> {
        self.proxied.send_raw(bytes);
        self.oracle.send_raw(bytes);
        let (expected, actual) = (self.oracle.replies(count), self.proxied.replies(count));
        assert_eq!(actual, expected, "{:?}; the proxy is on the left", Escaped(bytes));
        actual
    }

    /// Compares the selected database: every key's name, type and value, and whether it expires.
    #[track_caller]
    pub fn check_data(&mut self) {
        let keys = self.check("KEYS *");
        let for_each_key =
            |name| keys.items().iter().map(move |key| Command::new(name).arg(key.bytes()));
        let types = self.check_pipeline(for_each_key("TYPE"));
        let reads = keys.items().iter().zip(&types).map(|(key, kind)| {
            let (name, rest) = match kind.text().as_str() {
                "string" => ("GET", ""),
                "list" => ("LRANGE", "0 -1"),
                "set" => ("SMEMBERS", ""),
                "hash" => ("HGETALL", ""),
                "zset" => ("ZRANGE", "0 -1 WITHSCORES"),
                "stream" => ("XRANGE", "- +"),
                _ => ("DUMP", ""),
            };
            Command::new(name).arg(key.bytes()).args(rest.split_whitespace())
        });
        self.check_pipeline(reads);

        // Relative expiries were set at slightly different moments on the two sides.
        let actual = self.proxied.pipeline(for_each_key("PTTL"));
        let expected = self.oracle.pipeline(for_each_key("PTTL"));
        for ((key, actual), expected) in keys.items().iter().zip(actual).zip(expected) {
            assert_eq!(actual.integer().min(0), expected.integer().min(0), "expiry of {key:?}");
        }
    }
}

/// Sorts a reply whose order Redis does not promise.
fn canonical(command: &Command, mut reply: Value) -> Value {
    let (name, subcommand) = (command.word(0), command.word(1));
    let group = match (name.as_str(), subcommand.as_str()) {
        ("KEYS" | "SMEMBERS" | "SINTER" | "SUNION" | "SDIFF" | "HKEYS" | "HVALS", _)
        | ("PUBSUB", "CHANNELS" | "SHARDCHANNELS") => 1,
        ("HGETALL", _) | ("CONFIG", "GET") => 2,
        _ => return reply,
    };
    match &mut reply {
        Value::Map(pairs) => pairs.sort(),
        Value::Array(items) | Value::Set(items) => {
            let mut groups: Vec<&[Value]> = items.chunks(group).collect();
            groups.sort();
            *items = groups.concat();
        }
        _ => {}
    }
    reply
}
