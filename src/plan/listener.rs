//! The thread that reads a server's MONITOR output, and does nothing else that could delay it.
//!
//! A server buffers without limit for a monitor that is not read, and evicts keys to make room. So
//! this gives the connection up rather than fall behind.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use crate::cluster::{Connection, info_field};
use crate::migrate::{Error, SourceAccess, answered_within, unreadable};
use crate::net::Stream;
use crate::resp::Reply;

/// Of output that has been read and not yet looked at.
const MOST_QUEUED: usize = 32 << 20;
/// Of output that waits on the server. A quarter of its free memory, if that is less.
const MOST_BUFFERED: u64 = 32 << 20;
const LEAST_BUFFERED: u64 = 256 << 10;
const BETWEEN_LOOKS: Duration = Duration::from_millis(25);
const PATIENCE: Duration = Duration::from_secs(5);
const TO_DRAIN: Duration = Duration::from_secs(1);
const CLOSED: &str = "the server closed the connection";

pub enum Event {
    /// With the server's reply to COMMAND, and whether its buffer can be watched.
    Listening(Reply, bool),
    Output(Vec<u8>, OwnedSemaphorePermit),
}

/// Returns why it did not listen to the end, if it did not.
pub async fn listen(
    url: &str,
    access: &SourceAccess,
    duration: Option<Duration>,
    events: Sender<Event>,
) -> Result<Option<String>, Error> {
    // Ctrl-Z would stop the reading and leave the connection open, so it ends the plan too.
    let kinds = [libc::SIGINT, libc::SIGTERM, libc::SIGTSTP].map(SignalKind::from_raw);
    let mut control = access.connect(url, Some("a standalone server")).await?;
    let monitor = access.connect(url, None).await?;
    let id = monitor.id.unwrap_or_default().to_string();
    let questions: [&[&str]; 3] =
        [&["COMMAND"], &["INFO", "memory"], &["CLIENT", "LIST", "ID", &id]];
    let [commands, memory, listed] = promptly(control.call_all(questions)).await?;

    let mut signals =
        kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
    let mut stream = monitor.into_stream();
    start(&mut stream).await?;
    let _ = events.send(Event::Listening(commands, !listed.is_error()));
    let room = Arc::new(Semaphore::new(MOST_QUEUED));
    let stop = futures_util::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv())));
    let limit = buffer_limit(&memory.text());
    let cut_short = tokio::select! {
        why = relay(&mut stream, &events, &room) => Some(why),
        why = guard(control, &id, limit), if !listed.is_error() => Some(why),
        () = sleep(duration.unwrap_or_default()), if duration.is_some() => None,
        _ = stop => None,
    };
    // The server sends what it has before it hangs up.
    if cut_short.is_none() && promptly(send(&mut stream, b"QUIT\r\n")).await.is_ok() {
        let _ = timeout(TO_DRAIN, relay(&mut stream, &events, &room)).await;
    }
    Ok(cut_short)
}

async fn start(stream: &mut Stream) -> Result<(), Error> {
    let answer = promptly(async {
        send(stream, b"MONITOR\r\n").await?;
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && line.len() < 1024 {
            line.push(stream.read_u8().await?);
        }
        Ok(line)
    });
    match answer.await?.trim_ascii() {
        b"+OK" => Ok(()),
        refusal => Err(unreadable(format!(
            "it refused MONITOR ({}); allow that, or use --capture",
            String::from_utf8_lossy(refusal).trim_start_matches('-')
        ))),
    }
}

async fn send(stream: &mut Stream, request: &[u8]) -> std::io::Result<()> {
    stream.write_all(request).await?;
    stream.flush().await
}

/// Returns why it has ended.
async fn relay(stream: &mut Stream, events: &Sender<Event>, room: &Arc<Semaphore>) -> String {
    let mut buffer = vec![0; 256 << 10];
    loop {
        let Ok(length @ 1..) = stream.read(&mut buffer).await else {
            return CLOSED.into();
        };
        let Ok(permit) = room.clone().try_acquire_many_owned(length as u32 + 128) else {
            return "commands came faster than they could be read, and a longer wait would have \
                    cost the server memory"
                .into();
        };
        let _ = events.send(Event::Output(buffer[..length].into(), permit));
    }
}

fn buffer_limit(memory: &str) -> u64 {
    let bytes = |name| info_field(memory, name).and_then(|it| it.parse::<u64>().ok()).unwrap_or(0);
    match bytes("maxmemory") {
        0 => MOST_BUFFERED,
        most => {
            (most.saturating_sub(bytes("used_memory")) / 4).clamp(LEAST_BUFFERED, MOST_BUFFERED)
        }
    }
}

/// Returns when the server holds too much output, and more than at the look before. One large
/// value passes, as its line only shrinks.
async fn guard(mut connection: Connection, id: &str, limit: u64) -> String {
    let mut before = 0;
    while let Ok(listed) = connection.call(&["CLIENT", "LIST", "ID", id]).await {
        let listed = listed.text();
        let buffered = listed.split(' ').find_map(|it| it.strip_prefix("omem=")?.parse().ok());
        let buffered: u64 = buffered.unwrap_or(0);
        if buffered > limit && before > limit / 2 && buffered > before {
            return format!(
                "the server had {buffered} bytes of output waiting, and more would have cost it \
                 memory; run plan nearer to it"
            );
        }
        before = buffered;
        sleep(BETWEEN_LOOKS).await;
    }
    CLOSED.into()
}

async fn promptly<T>(step: impl Future<Output = std::io::Result<T>>) -> Result<T, Error> {
    answered_within(PATIENCE, step).await
}
