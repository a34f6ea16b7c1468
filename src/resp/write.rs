//! Encoding of replies and requests.

/// The protocol version that a connection speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// Appends protocol frames to a buffer. Aggregates are a header followed by their elements.
pub trait RespWrite {
    fn put_raw(&mut self, bytes: &[u8]);

    #[inline(always)]
    fn put_header(&mut self, marker: u8, length: usize) {
        match length {
            0..10 => self.put_raw(&[marker, b'0' + length as u8, b'\r', b'\n']),
            _ => self.put_long_header(marker, length),
        }
    }

    fn put_long_header(&mut self, marker: u8, length: usize) {
        if length < 100 {
            let (tens, ones) = ((length / 10) as u8, (length % 10) as u8);
            self.put_raw(&[marker, b'0' + tens, b'0' + ones, b'\r', b'\n']);
        } else {
            self.put_raw(&[marker]);
            self.put_raw(itoa::Buffer::new().format(length).as_bytes());
            self.put_raw(b"\r\n");
        }
    }

    /// Line breaks become spaces, so that a client's text cannot end the frame early.
    fn put_line(&mut self, marker: u8, text: &[u8]) {
        self.put_raw(&[marker]);
        for (index, piece) in text.split(|byte| b"\r\n".contains(byte)).enumerate() {
            if index > 0 {
                self.put_raw(b" ");
            }
            self.put_raw(piece);
        }
        self.put_raw(b"\r\n");
    }

    fn put_integer(&mut self, value: i64) {
        self.put_line(b':', itoa::Buffer::new().format(value).as_bytes());
    }

    #[inline]
    fn put_bulk(&mut self, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        self.put_header(b'$', value.len());
        self.put_raw(value);
        self.put_raw(b"\r\n");
    }

    /// Text meant for people, such as INFO's: a verbatim string in RESP3.
    fn put_text(&mut self, protocol: Protocol, text: &[u8]) {
        match protocol {
            Protocol::Resp2 => self.put_bulk(text),
            Protocol::Resp3 => {
                self.put_header(b'=', text.len() + 4);
                self.put_raw(b"txt:");
                self.put_raw(text);
                self.put_raw(b"\r\n");
            }
        }
    }

    fn put_null(&mut self, protocol: Protocol) {
        self.put_raw(protocol.pick(b"$-1\r\n", b"_\r\n"));
    }

    fn put_null_array(&mut self, protocol: Protocol) {
        self.put_raw(protocol.pick(b"*-1\r\n", b"_\r\n"));
    }

    #[inline]
    fn put_array(&mut self, length: usize) {
        self.put_header(b'*', length);
    }

    fn put_map(&mut self, protocol: Protocol, pairs: usize) {
        self.put_header(protocol.pick(b'*', b'%'), protocol.pick(pairs * 2, pairs));
    }

    fn put_set(&mut self, protocol: Protocol, length: usize) {
        self.put_header(protocol.pick(b'*', b'~'), length);
    }

    fn put_push(&mut self, protocol: Protocol, length: usize) {
        self.put_header(protocol.pick(b'*', b'>'), length);
    }

    /// An array of bulk strings, which is also the form of a request.
    fn put_strings<T: AsRef<[u8]>>(&mut self, strings: &[T]) {
        self.put_array(strings.len());
        for string in strings {
            self.put_bulk(string);
        }
    }
}

impl RespWrite for Vec<u8> {
    #[inline]
    fn put_raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

impl Protocol {
    pub fn pick<T>(self, resp2: T, resp3: T) -> T {
        match self {
            Self::Resp2 => resp2,
            Self::Resp3 => resp3,
        }
    }
}
