//! Seeds, and the credentials and TLS choice that their URLs carry.
//!
//! No message repeats a seed: even a malformed one may hold part of a password.

use percent_encoding::percent_decode_str;
use url::Url;

use super::error::Mistake;
use super::yaml::Yaml;
use super::{Address, ClusterSettings, Secret};

const DEFAULT_PORT: u16 = 6379;

const MALFORMED: &str = "expected host:port or redis[s]://[user:password@]host[:port], \
                         with any of , / ? # % in a password percent-encoded";

pub(super) struct Seed {
    line: usize,
    pub address: Address,
    username: Option<String>,
    password: Option<Secret>,
    /// `None` for `host:port`, which leaves the choice to `cluster.tls`.
    tls: Option<bool>,
}

pub(super) fn parse_all(list: &Yaml) -> Result<Vec<Seed>, Mistake> {
    let parse = |(item, text): (&Yaml, &str)| {
        let seed = Seed::parse(item.line, text).map_err(|problem| item.mistake(problem))?;
        let problem =
            "expected user:password@ or :password@; a user alone goes in cluster.username";
        if seed.has_lone_word() { Err(item.mistake(problem)) } else { Ok(seed) }
    };
    list.comma_separated()?.into_iter().map(parse).collect()
}

impl Seed {
    fn parse(line: usize, text: &str) -> Result<Self, &'static str> {
        if !text.contains("://") {
            let address = text.parse().or(Err(MALFORMED))?;
            return Ok(Self { line, address, username: None, password: None, tls: None });
        }
        let url = Url::parse(text).or(Err(MALFORMED))?;
        let tls = match url.scheme() {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(MALFORMED),
        };
        if url.query().is_some() || url.fragment().is_some() || url.path().contains('@') {
            return Err(MALFORMED);
        }
        if !matches!(url.path(), "" | "/" | "/0") {
            return Err("expected a URL without a database; clients choose theirs with SELECT");
        }
        let (host, port) = (url.host_str().ok_or(MALFORMED)?, url.port().unwrap_or(DEFAULT_PORT));
        let username = percent_decode_str(url.username()).decode_utf8().or(Err(MALFORMED))?;
        Ok(Self {
            line,
            address: format!("{host}:{port}").parse().or(Err(MALFORMED))?,
            username: (!username.is_empty()).then(|| username.into_owned()),
            password: url.password().map(|text| Secret::Inline(percent_decode_str(text).collect())),
            tls: Some(tls),
        })
    }

    /// Clients disagree on whether a lone word before the `@` is a user or a password.
    fn has_lone_word(&self) -> bool {
        self.username.is_some() && self.password.is_none()
    }

    /// Fills in what the URL says. All nodes are reached the same way, so a difference is an error.
    pub fn fill(
        &self,
        cluster: &mut ClusterSettings,
        tls: &mut Option<bool>,
    ) -> Result<(), Mistake> {
        let (part, key) = if !agree(&mut cluster.username, &self.username) {
            ("user", "cluster.username")
        } else if !agree(&mut cluster.password, &self.password) {
            ("password", "cluster.password or cluster.password_file")
        } else if !agree(tls, &self.tls) {
            ("scheme", "cluster.tls (rediss:// is TLS, redis:// is not)")
        } else {
            return Ok(());
        };
        let problem = format!("expected the URL's {part} to agree with the other seeds and {key}");
        Err(Mistake { line: self.line, problem })
    }
}

fn agree<T: Clone + PartialEq>(setting: &mut Option<T>, from_url: &Option<T>) -> bool {
    from_url.as_ref().is_none_or(|value| setting.get_or_insert_with(|| value.clone()) == value)
}

impl std::str::FromStr for super::server::ServerUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let seed = Seed::parse(0, text)?;
        // No other setting names this user, and the colon shows that it is one.
        if seed.has_lone_word() && !text.contains(":@") {
            return Err("expected user:password@ or :password@, or user:@ with a password file");
        }
        let Seed { address, username, password, tls, .. } = seed;
        Ok(Self { address, username, password, tls: tls == Some(true) })
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::{parsed, problem};
    use crate::config::{ClusterTls, Secret};

    #[test]
    fn urls_fill_in_credentials_and_tls() {
        let cluster = parsed(
            "cluster: {seeds: ['rediss://m%65:p%40%2C@a/0, b:7001', 'REDISS://[::1]:7002']}",
        )
        .cluster;
        let seeds: Vec<String> = cluster.seeds.iter().map(ToString::to_string).collect();
        assert_eq!(seeds, ["a:6379", "b:7001", "[::1]:7002"]);
        assert_eq!(cluster.username.as_deref(), Some("me"));
        assert_eq!(cluster.password, Some(Secret::Inline("p@,".into())));
        assert_eq!(cluster.tls, Some(ClusterTls::default()));
    }

    #[test]
    fn a_source_can_name_its_user_without_the_password() {
        let source = parsed("source: 'redis://app:@a'").source.unwrap();
        assert_eq!((source.username.as_deref(), source.password), (Some("app"), None));
        assert!(problem("source: 'redis://app@a'").contains("user:@ with a password file"));
    }

    #[test]
    fn a_url_may_repeat_what_other_keys_say() {
        let from_url =
            parsed("cluster: {seeds: 'rediss://:pw@a', password: pw, tls: {ca_file: ca}}");
        assert_eq!(
            from_url,
            parsed("cluster: {seeds: 'a:6379', password: pw, tls: {ca_file: ca}}")
        );
    }

    #[test]
    fn bad_seeds_are_explained_without_their_password() {
        for (keys, expected) in [
            ("seeds: 'redis://:hunter2@a,redis://:hunter3@b'", "URL's password"),
            ("seeds: 'redis://:hunter2@a', password: hunter3", "URL's password"),
            ("seeds: 'redis://me:hunter2@a', username: you", "URL's user"),
            ("seeds: 'redis://a,rediss://b'", "URL's scheme"),
            ("seeds: 'redis://a', tls: {}", "URL's scheme"),
            ("seeds: 'rediss://a', tls: false", "URL's scheme"),
            ("seeds: 'redis://:hunter2@a/3'", "without a database"),
            ("seeds: 'redis://hunter2@a'", "user:password@"),
            ("seeds: 'redis://me:12#hunter2@a'", "percent-encoded"),
            ("seeds: 'redis://me:12/hunter2@a'", "percent-encoded"),
            ("seeds: 'redis://me:12,hunter2,x@a'", "percent-encoded"),
            ("seeds: 'http://:hunter2@a'", "expected host:port"),
            ("seeds: 'me:hunter2@a:1'", "expected host:port"),
        ] {
            let problem = problem(&format!("cluster: {{{keys}}}"));
            assert!(problem.starts_with("1: cluster.seeds: "), "{problem}");
            assert!(problem.contains(expected) && !problem.contains("hunter"), "{problem}");
        }
    }
}
