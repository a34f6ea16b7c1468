//! Work that is not done on a worker.

use std::io;

use tokio::runtime::LocalRuntime;

/// For a subcommand, which has no workers.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = LocalRuntime::new()?;
    let output = runtime.block_on(work);
    // A name lookup that timed out may still be running.
    runtime.shutdown_background();
    Ok(output)
}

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
