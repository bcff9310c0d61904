//! As much of DNS as a stub needs: read one question, and answer it. The question comes from
//! the sandbox, so its name is made safe to print, and nothing of it is ever sent on.

use std::net::Ipv4Addr;

const HEADER: usize = 12;
const TYPE_A: u16 = 1;
const CLASS_INTERNET: [u8; 2] = [0, 1];
const NO_SUCH_NAME: u8 = 3;
/// Short, so that programs notice a change of grants.
const SECONDS_TO_LIVE: u32 = 1;

#[derive(Debug)]
pub(crate) struct Query {
    /// In lower case, without a final dot, and with `?` for a byte that no host name has.
    pub(crate) name: String,
    /// The record type.
    pub(crate) kind: u16,
    /// The header and the question, which an answer repeats.
    asked: Vec<u8>,
}

impl Query {
    /// `None` for anything but a standard query with one question.
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_at_checked(HEADER)?;
        if header[2] & 0xf8 != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let mut name = String::new();
        while let length @ 1.. = usize::from(*rest.split_off_first()?) {
            // Over 63 is a pointer, and a first name has nothing to point back to.
            if length > 63 || name.len() + length > 253 {
                return None;
            }
            name.extend(rest.split_off(..length)?.iter().map(|byte| match byte {
                b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => {
                    char::from(byte.to_ascii_lowercase())
                }
                _ => '?',
            }));
            name.push('.');
        }
        name.pop();
        let tail = rest.split_off(..4)?;
        (tail[2..] == CLASS_INTERNET).then(|| Self {
            name,
            kind: u16::from_be_bytes([tail[0], tail[1]]),
            asked: packet[..packet.len() - rest.len()].to_vec(),
        })
    }

    /// `None` says that the name does not exist. A name that does has only an A record.
    pub(crate) fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let mut packet = self.asked.clone();
        // An authoritative response, from a server that offers recursion.
        packet[2] = 0x84 | (packet[2] & 1);
        packet[3] = 0x80 | if address.is_none() { NO_SUCH_NAME } else { 0 };
        packet[6..HEADER].fill(0);
        if let Some(address) = address.filter(|_| self.kind == TYPE_A) {
            packet[7] = 1;
            packet.extend([0xc0, HEADER as u8]);
            packet.extend(TYPE_A.to_be_bytes());
            packet.extend(CLASS_INTERNET);
            packet.extend(SECONDS_TO_LIVE.to_be_bytes());
            packet.extend([0, 4]);
            packet.extend(address.octets());
        }
        packet
    }
}
