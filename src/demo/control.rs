//! Just enough of a client to set servers up without `redis-cli`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::resp::RespWrite;

/// Generous, as it only matters when something is broken or the machine is overloaded.
const DEADLINE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Runs one command on a new connection. The reply's strings and numbers come back one per line.
pub(super) fn query(
    address: SocketAddr,
    password: Option<&str>,
    command: &[&str],
) -> io::Result<String> {
    let stream = TcpStream::connect_timeout(&address, DEADLINE)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    let mut connection = BufReader::new(stream);
    if let Some(password) = password {
        exchange(&mut connection, &["AUTH", password])?;
    }
    exchange(&mut connection, command)
}

/// Polls until `reached` says so or fails.
pub(super) fn wait_until(
    goal: &str,
    mut reached: impl FnMut() -> io::Result<bool>,
) -> io::Result<()> {
    let deadline = Instant::now() + DEADLINE;
    while !reached()? {
        if Instant::now() > deadline {
            let message = format!("timed out waiting until {goal}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn exchange(connection: &mut BufReader<TcpStream>, command: &[&str]) -> io::Result<String> {
    let mut request = Vec::new();
    request.put_strings(command);
    connection.get_mut().write_all(&request)?;
    let mut lines = Vec::new();
    read_flattened(connection, &mut lines)?;
    Ok(lines.join("\n"))
}

fn read_flattened(input: &mut impl BufRead, lines: &mut Vec<String>) -> io::Result<()> {
    let mut header = String::new();
    input.read_line(&mut header)?;
    let Some((kind, rest)) = header.trim_end().split_at_checked(1) else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    match (kind, rest.parse::<u64>()) {
        ("-", _) => return Err(io::Error::other(rest)),
        ("*", Ok(count)) => (0..count).try_for_each(|_| read_flattened(input, lines))?,
        ("$", Ok(length)) => {
            let mut body = Vec::new();
            input.take(length).read_to_end(&mut body)?;
            input.read_exact(&mut [0; 2])?;
            lines.push(String::from_utf8_lossy(&body).into_owned());
        }
        ("*" | "$", Err(_)) => lines.push(String::new()),
        _ => lines.push(rest.to_owned()),
    }
    Ok(())
}
