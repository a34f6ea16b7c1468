//! AUTH and HELLO.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use subtle::ConstantTimeEq;

use crate::client::state::{Client, client_name};
use crate::cluster::{Credentials, Profile, Query, Retry};
use crate::config::AuthMode;
use crate::execute::{Caller, Context, rights};
use crate::resp::{Protocol, Reply, Request, RespWrite};

/// Enough for a user with two passwords, in both protocols, with tracking and without.
const MOST_GATEWAYS: usize = 9;

pub const NOAUTH: Reply = Reply::fixed(b"-NOAUTH Authentication required.\r\n");
const WRONGPASS: Reply =
    Reply::fixed(b"-WRONGPASS invalid username-password pair or user is disabled.\r\n");

pub async fn auth(client: &Client, context: &Context, request: Request<'_>) -> Result<(), Reply> {
    let settings = &context.settings().clients;
    match request.arg_count() {
        2 if settings.auth == AuthMode::Local && settings.password.is_none() => Err(Reply::error(
            "ERR AUTH <password> called without any password configured for the default \
                 user. Are you sure your configuration is correct?",
        )),
        2 => log_in(client, context, b"default", request.arg(1)).await,
        3 => log_in(client, context, request.arg(1), request.arg(2)).await,
        _ => Err(Reply::syntax_error()),
    }
}

pub async fn hello(
    client: &Client,
    context: &Context,
    request: Request<'_>,
) -> Result<Reply, Reply> {
    let protocol = match request.get(1).map(|_| request.integer(1)) {
        None => context.protocol(),
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err(Reply::error("NOPROTO unsupported protocol version")),
        Some(None) => {
            return Err(Reply::error("ERR Protocol version is not an integer or out of range"));
        }
    };
    let (mut credentials, mut name, mut index) = (None, None, 2);
    while index < request.arg_count() {
        if request.is(index, "auth") && index + 2 < request.arg_count() {
            credentials = Some((request.arg(index + 1), request.arg(index + 2)));
            index += 3;
        } else if request.is(index, "setname") && index + 1 < request.arg_count() {
            name = Some(client_name(request.arg(index + 1))?);
            index += 2;
        } else {
            let option = request.arg(index);
            return Err(Reply::error(
                [b"ERR Syntax error in HELLO option '", option, b"'"].concat(),
            ));
        }
    }
    if let Some((username, password)) = credentials {
        log_in(client, context, username, password).await?;
    }
    // Libraries greet their Sentinels too, and often have no password for those.
    if !client.session.is_authenticated() && context.settings().clients.sentinel.is_none() {
        return Err(Reply::error(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the \
             HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and \
             select the RESP protocol version at the same time",
        ));
    }
    let greeting = greeting(client, protocol).await?;
    client.session.protocol.set(protocol);
    if let Some(name) = name {
        client.session.set_name(name);
    }
    Ok(greeting)
}

/// The server's name, version and modules are a node's; the rest is the proxy's.
async fn greeting(client: &Client, protocol: Protocol) -> Result<Reply, Reply> {
    let cluster = &client.worker().executor.cluster;
    let mut hold = crate::cluster::Hold::new(cluster);
    while cluster.view().facts.greeting.field("version").is_none() {
        hold.wait_out(None, cluster.view().problem.as_deref().unwrap_or_default()).await?;
    }
    let fields: Vec<_> = cluster.view().facts.greeting.pairs().collect();
    Ok(Reply::build(|out| {
        out.put_map(protocol, fields.len());
        for (name, value) in &fields {
            out.put_raw(name.raw());
            match name.as_bytes().unwrap_or_default() {
                b"proto" => out.put_integer(protocol as i64),
                b"id" => out.put_integer(client.socket.id as i64),
                b"mode" => out.put_bulk("standalone"),
                b"role" => out.put_bulk("master"),
                b"modules" => {
                    out.put_array(value.elements().count());
                    for module in value.elements() {
                        out.put_map(protocol, module.pairs().count());
                        module.elements().for_each(|element| out.put_raw(element.raw()));
                    }
                }
                _ => out.put_raw(value.raw()),
            }
        }
    }))
}

async fn log_in(
    client: &Client,
    context: &Context,
    username: &[u8],
    password: &[u8],
) -> Result<(), Reply> {
    let settings = &context.settings().clients;
    let mut user = Credentials { username: username.into(), password: password.into() };
    let is_right = match (settings.auth, &settings.password) {
        (AuthMode::Cluster, _) => {
            admit(&client.worker().anonymous, &mut user, context.protocol()).await?
        }
        (AuthMode::Local, None) => username == b"default",
        (AuthMode::Local, Some(secret)) => {
            let expected = secret.fetch().await.map_err(|error| {
                tracing::error!("clients.password_file: {error}");
                Reply::error("ERR slotmux: the proxy cannot read its password file")
            })?;
            // Digests have one length, so the time taken does not tell the password's.
            let digest = |text: &[u8]| sha1_smol::Sha1::from(text).digest().bytes();
            bool::from(digest(&expected).ct_eq(&digest(password))) && username == b"default"
        }
    };
    if !is_right {
        client.worker().shared.auth_failures.inc();
        return Err(WRONGPASS);
    }
    let db = context.db;
    if settings.auth == AuthMode::Cluster {
        // The nodes would not know that the user's next commands are in this database.
        rights::check_databases(&client.worker().anonymous, username, db..db + 1).await?;
    }
    client.session.log_in(Some(user).filter(|_| settings.auth == AuthMode::Cluster));
    Ok(())
}

/// Like [`verify`]. A user that takes any password is given one and the same, as each
/// would have connections of its own.
async fn admit(proxy: &Caller, user: &mut Credentials, protocol: Protocol) -> Result<bool, Reply> {
    static UNGUESSABLE: LazyLock<[u64; 2]> =
        LazyLock::new(|| [0, 1].map(|it| RandomState::new().hash_one(it)));
    if proxy.cluster().gateways_of(&user.username) >= MOST_GATEWAYS {
        let any = Credentials { password: format!("{:x?}", *UNGUESSABLE).into(), ..user.clone() };
        if verify(proxy, &any, protocol).await? {
            *user = any;
            return Ok(true);
        }
    }
    verify(proxy, user, protocol).await
}

/// Whether the cluster accepts the credentials now. They are repeated on the user's own link,
/// which that cannot change, and which is opened with them if there is none.
pub async fn verify(proxy: &Caller, user: &Credentials, protocol: Protocol) -> Result<bool, Reply> {
    let cluster = proxy.cluster();
    let gateway =
        cluster.gateway(&Profile { protocol, user: Some(user.clone()), ..Profile::default() });
    let question = Query::read(&[&b"AUTH"[..], &user.username, &user.password]);
    let mut retry = Retry::new(&proxy.gateway, cluster.any_slot());
    loop {
        let node = retry.target().await?.node;
        match gateway.ask(&node, &question, false).await.or_refusal(&node) {
            Ok(reply) if reply.is_error_of("WRONGPASS") => return Ok(false),
            Ok(reply) => return reply.into_result().map(|_| true),
            Err(_) if gateway.is_revoked() => return Ok(false),
            Err(refusal) => retry.absorb(refusal).await?,
        }
    }
}
