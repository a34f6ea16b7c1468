//! Passwords, which never appear in `Debug` output or in messages.

use std::path::PathBuf;
use std::{fmt, fs, io};

#[derive(Clone, PartialEq, Eq)]
pub enum Secret {
    Inline(Vec<u8>),
    File(PathBuf),
}

impl Secret {
    /// The password. A file is read on each call, so that a rotated password is picked up.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let path = match self {
            Self::Inline(password) => return Ok(password.clone()),
            Self::File(path) => path,
        };
        let unreadable = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
        };
        let mut password = fs::read(path).map_err(unreadable)?;
        while let Some(b'\r' | b'\n') = password.last() {
            password.pop();
        }
        // A file caught halfway through a rewrite must not make the empty password valid.
        if password.is_empty() {
            return Err(unreadable(io::Error::other("the file holds no password")));
        }
        Ok(password)
    }

    /// [`Self::read`] for a worker, whose clients must not wait for a slow disk.
    pub async fn fetch(&self) -> io::Result<Vec<u8>> {
        match self.clone() {
            Self::Inline(password) => Ok(password),
            file => tokio::task::spawn_blocking(move || file.read()).await?,
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inline(_) => f.write_str("Inline(..)"),
            Self::File(path) => f.debug_tuple("File").field(path).finish(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_anew_without_its_line_ending() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let secret = Secret::File(file.path().into());
        for (content, password) in [("one\n", "one"), (" two \r\n", " two "), ("three", "three")] {
            fs::write(&file, content).unwrap();
            assert_eq!(secret.read().unwrap(), password.as_bytes());
        }
        fs::write(&file, "\n").unwrap();
        assert!(secret.read().unwrap_err().to_string().ends_with("holds no password"));
    }

    #[test]
    fn debug_output_hides_the_password() {
        assert_eq!(format!("{:?}", Secret::Inline("hunter2".into())), "Inline(..)");
    }
}
