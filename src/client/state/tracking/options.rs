//! The arguments of CLIENT TRACKING.

use std::collections::BTreeSet;

use crate::resp::{Reply, Request, parse_integer};

/// Each client's prefixes are compared with one another and with every changed key.
const MAX_PREFIXES: usize = 1024;

/// Which keys the client is told about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    AllRead,
    OptIn,
    OptOut,
    Broadcast,
}

#[derive(Default)]
pub struct Options<'a> {
    broadcast: bool,
    opt_in: bool,
    opt_out: bool,
    pub prefixes: Vec<&'a [u8]>,
    pub no_loop: bool,
    pub redirect: Option<i64>,
}

impl<'a> Options<'a> {
    pub fn parse(request: Request<'a>) -> Result<Self, Reply> {
        let (mut options, mut args) = (Self::default(), request.args().skip(3));
        while let Some(word) = args.next() {
            match &word.to_ascii_lowercase()[..] {
                b"bcast" => options.broadcast = true,
                b"optin" => options.opt_in = true,
                b"optout" => options.opt_out = true,
                b"prefix" => options.prefixes.push(args.next().ok_or_else(Reply::syntax_error)?),
                b"noloop" => options.no_loop = true,
                b"redirect" => {
                    let id = args.next().ok_or_else(Reply::syntax_error)?;
                    if options.redirect.is_some() {
                        return Err(Reply::error(
                            "ERR A client can only redirect to a single other client",
                        ));
                    }
                    options.redirect = Some(parse_integer(id).ok_or_else(Reply::not_an_integer)?);
                }
                _ => return Err(Reply::syntax_error()),
            }
        }
        Ok(options)
    }

    /// The server's checks, in its order.
    pub fn mode_after(&self, former: Option<Mode>) -> Result<Mode, Reply> {
        let mode = match self {
            Self { broadcast: true, .. } => Mode::Broadcast,
            Self { opt_in: true, .. } => Mode::OptIn,
            Self { opt_out: true, .. } => Mode::OptOut,
            _ => Mode::AllRead,
        };
        let switch = |what| {
            format!(
                "You can't switch {what} before disabling tracking for this client, and then \
                 re-enabling it with a different mode."
            )
        };
        let complaint = if !self.broadcast && !self.prefixes.is_empty() {
            "PREFIX option requires BCAST mode to be enabled".into()
        } else if former.is_some_and(|former| (former == Mode::Broadcast) != self.broadcast) {
            switch("BCAST mode on/off")
        } else if self.broadcast && (self.opt_in || self.opt_out) {
            "OPTIN and OPTOUT are not compatible with BCAST".into()
        } else if self.opt_in && self.opt_out {
            "You can't specify both OPTIN mode and OPTOUT mode".into()
        } else if self.opt_in && former == Some(Mode::OptOut)
            || self.opt_out && former == Some(Mode::OptIn)
        {
            switch("OPTIN/OPTOUT mode")
        } else {
            return Ok(mode);
        };
        Err(Reply::error(format!("ERR {complaint}")))
    }

    pub fn check_overlaps(&self, existing: &BTreeSet<Vec<u8>>) -> Result<(), Reply> {
        if existing.len() + self.prefixes.len() > MAX_PREFIXES {
            let complaint =
                format!("ERR slotmux: a client can track at most {MAX_PREFIXES} prefixes");
            return Err(Reply::error(complaint));
        }
        for (index, prefix) in self.prefixes.iter().enumerate() {
            let existing = existing.iter().map(|other| ("an existing", other.as_slice()));
            let later = self.prefixes[index + 1..].iter().map(|other| ("another provided", *other));
            let overlaps =
                |(_, other): &(_, &[u8])| other.starts_with(prefix) || prefix.starts_with(other);
            if let Some((which, other)) = existing.chain(later).find(overlaps) {
                let parts: [&[u8]; 7] = [
                    b"ERR Prefix '",
                    prefix,
                    b"' overlaps with ",
                    which.as_bytes(),
                    b" prefix '",
                    other,
                    b"'. Prefixes for a single client must not overlap.",
                ];
                return Err(Reply::error(parts.concat()));
            }
        }
        Ok(())
    }
}
