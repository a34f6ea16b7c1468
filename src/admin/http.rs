//! Bounded HTTP/1 serving: one request on each connection, within a deadline.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub type Request = hyper::Request<hyper::body::Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

const MAX_CONNECTIONS: usize = 64;
const MAX_HEADER_BYTES: usize = 32 * 1024;
/// For the request and the response together.
const DEADLINE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Passes each request to `answer`, with the address that it came from.
pub async fn serve(
    listener: TcpListener,
    answer: impl AsyncFn(Request, IpAddr) -> Response + 'static,
) {
    let answer = Rc::new(answer);
    let mut open = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // The process is out of descriptors, or the peer has already gone.
            sleep(ACCEPT_RETRY).await;
            continue;
        };

        open.retain(|connection| !connection.is_finished());
        // The oldest makes room, as otherwise idle connections could keep the probes out.
        if open.len() == MAX_CONNECTIONS {
            open.pop_front();
        }
        let answer = answer.clone();
        let service = service_fn(move |request| {
            let answer = answer.clone();
            async move { Ok::<_, Infallible>(answer(request, peer.ip()).await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        open.push_back(AbortOnDropHandle::new(spawn_local(timeout(DEADLINE, connection))));
    }
}
