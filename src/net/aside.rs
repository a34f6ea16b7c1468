//! Keeps long work off the workers.

/// Does work on another thread if it is long, so that the worker's other clients need not wait.
pub async fn aside_if<T: Send + 'static>(
    is_long: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if !is_long {
        return work();
    }
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        // A panic ends the process, so the runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}
