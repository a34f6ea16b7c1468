//! A child process that does not outlive its owner.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;

use parking_lot::Mutex;

/// A child that is killed on drop and, on Linux, also when this process is killed.
#[derive(Debug)]
pub struct Process {
    child: Mutex<Child>,
    /// Dropping this ends the thread that spawned the child.
    _keeper: mpsc::Sender<()>,
}

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        // In a group of its own, the child misses the terminal's Ctrl-C, so the owner decides
        // the order of shutdown.
        command.stdin(Stdio::null()).process_group(0);
        #[cfg(target_os = "linux")]
        die_with_spawning_thread(&mut command);

        // The parent-death signal follows the spawning thread, and the caller's may end early.
        let (send_child, child) = mpsc::channel();
        let (keeper, dropped) = mpsc::channel();
        thread::Builder::new().name("child-keeper".into()).spawn(move || {
            let _ = send_child.send(command.spawn());
            drop(command);
            let _ = dropped.recv();
        })?;
        let child = child.recv().map_err(io::Error::other)??;
        Ok(Self { child: Mutex::new(child), _keeper: keeper })
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// `None` while the child is running.
    pub fn exit_status(&self) -> io::Result<Option<ExitStatus>> {
        self.child.lock().try_wait()
    }

    /// Sends a signal such as `libc::SIGTERM`. Fails if the child has exited.
    pub fn signal(&self, signal: libc::c_int) -> io::Result<()> {
        let mut child = self.child.lock();
        if let Some(status) = child.try_wait()? {
            return Err(io::Error::other(format!("the process has ended ({status})")));
        }
        // SAFETY: `kill` takes no pointers. The child is not reaped, so the pid is still its own.
        match unsafe { libc::kill(child.id().cast_signed(), signal) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Sends SIGKILL and waits until the child is gone.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        // Both calls fail only when the child is gone already.
        let _ = child.kill();
        let _ = child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

#[cfg(target_os = "linux")]
fn die_with_spawning_thread(command: &mut Command) {
    let parent = std::process::id().cast_signed();
    let arm = move || {
        // SAFETY: neither call takes a pointer.
        let armed = unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) == 0
                // A parent that died before `prctl` sends no signal.
                && libc::getppid() == parent
        };
        if armed { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(arm) };
}
