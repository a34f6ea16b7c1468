//! The SHA-1 by which a script is known.

pub type Digest = [u8; 20];

pub fn parse_digest(hex: &[u8]) -> Option<Digest> {
    let hex: &[u8; 40] = hex.try_into().ok()?;
    let mut digest = [0; 20];
    for (byte, pair) in digest.iter_mut().zip(hex.as_chunks::<2>().0) {
        let [high, low] = pair.map(|digit| char::from(digit).to_digit(16));
        *byte = (high? << 4 | low?) as u8;
    }
    Some(digest)
}

pub fn hex(digest: &Digest) -> [u8; 40] {
    std::array::from_fn(|place| {
        b"0123456789abcdef"[usize::from(digest[place / 2] >> (4 - place % 2 * 4) & 15)]
    })
}

pub fn digest(text: &[u8]) -> Digest {
    sha1_smol::Sha1::from(text).digest().bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_are_written_as_a_server_writes_them() {
        let text = b"e0e1f9fabfc9d4800c877a703b823ac0578ff8db";
        assert_eq!(&hex(&digest(b"return 1")), text);
        assert_eq!(parse_digest(&text.to_ascii_uppercase()), Some(digest(b"return 1")));
        assert_eq!(parse_digest(&[b'g'; 40]), None);
    }
}
