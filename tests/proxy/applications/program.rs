//! One of the programs in `tests/applications`, as a child process.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::{env, process, thread};

use slotmux::demo::Process;
use tempfile::TempDir;

use crate::support::{eventually, wait_for};

/// Job programs print this after each round, and go on until a file named `stop` appears.
const ROUND: &str = "round done";

pub struct Program {
    process: Process,
    directory: TempDir,
}

impl Program {
    pub fn start(file: &str, url: &str) -> Self {
        let mut command = process::Command::new(match file.rsplit('.').next() {
            Some("py") => env::var_os("SLOTMUX_TEST_PYTHON").unwrap_or("python3".into()),
            Some("js") => "node".into(),
            Some("rb") => "ruby".into(),
            _ => "php".into(),
        });
        let directory = TempDir::with_prefix("slotmux-application-").unwrap();
        let log = File::create(directory.path().join("log")).unwrap();
        command
            .arg(format!("{}/tests/applications/{file}", env!("CARGO_MANIFEST_DIR")))
            .env("REDIS_URL", url)
            .current_dir(&directory)
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .process_group(0);
        Self { process: Process::spawn(command).expect("its interpreter is installed"), directory }
    }

    /// Waits for the end of a round that begins after this call.
    #[track_caller]
    pub fn wait_for_a_new_round(&self) {
        let rounds = || self.log().matches(ROUND).count();
        let goal = rounds() + 2;
        eventually("the program finishes a round of jobs", || {
            assert_eq!(self.process.exit_status().unwrap(), None, "the program has ended");
            rounds() >= goal
        });
    }

    #[track_caller]
    pub fn finish(self) {
        File::create(self.directory.path().join("stop")).unwrap();
        let status = wait_for("the program ends", || self.process.exit_status().unwrap());
        assert!(status.success(), "the program ended with {status}");
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.path().join("log")).unwrap()).into_owned()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if thread::panicking() {
            // SAFETY: a plain system call. The group holds the program and the workers it started.
            unsafe { libc::killpg(self.process.pid() as libc::pid_t, libc::SIGKILL) };
            eprintln!("--- output of the program ---\n{}", self.log());
        }
    }
}
