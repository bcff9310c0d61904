//! As much of DNS as a stub needs: read one question, and answer it. The question comes from
//! the sandbox, so its name is made safe to print, and at most its name and type are sent on.

use std::net::Ipv4Addr;

const HEADER: usize = 12;
const TYPE_A: u16 = 1;
const TYPE_TXT: u16 = 16;
const TYPE_SRV: u16 = 33;
/// CNAME, AAAA, SVCB, HTTPS and ANY, which clients ask for beside A and do without.
const OPTIONAL_TYPES: [u16; 5] = [5, 28, 64, 65, 255];
const TRUNCATED: u8 = 2;
const SERVER_FAILURE: u8 = 2;
const CLASS_INTERNET: [u8; 2] = [0, 1];
const NO_SUCH_NAME: u8 = 3;
/// Short, so that programs notice a change of grants.
const SECONDS_TO_LIVE: u32 = 1;

#[derive(Debug)]
pub(crate) struct DnsQuery {
    /// In lower case, without a final dot, and with `?` for a byte that no host name has.
    pub(crate) name: String,
    /// The record type.
    pub(crate) kind: u16,
    /// The header and the question, which an answer repeats.
    asked: Vec<u8>,
}

impl DnsQuery {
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

    /// The name, without the `_service._protocol.` of an SRV query.
    pub(crate) fn domain(&self) -> &str {
        match self.name.splitn(3, '.').collect::<Vec<_>>()[..] {
            [service, "_tcp" | "_udp", domain]
                if self.kind == TYPE_SRV && service.starts_with('_') && !service.contains('?') =>
            {
                domain
            }
            _ => &self.name,
        }
    }

    /// Whether only the host's resolver can answer. apt follows an SRV record for HTTP, and then
    /// sends a `Host` that differs from the name that it connected to, so it is told of none.
    pub(crate) fn is_for_host(&self) -> bool {
        let is_web = self.name.starts_with("_http.") || self.name.starts_with("_https.");
        self.kind == TYPE_TXT || self.kind == TYPE_SRV && !is_web
    }

    /// Whether the empty answer that it gets is likely to make its program fail.
    pub(crate) fn is_unsupported(&self) -> bool {
        !matches!(self.kind, TYPE_A | TYPE_TXT | TYPE_SRV) && !OPTIONAL_TYPES.contains(&self.kind)
    }

    /// The same question, with none of the sandbox's id, flags, letter case or options.
    pub(crate) fn for_host(&self, id: [u8; 2]) -> Vec<u8> {
        let question = self.asked[HEADER..].to_ascii_lowercase();
        [&id[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0], &question].concat()
    }

    /// The answer section of the host's `reply`. The others hold addresses, which mean nothing
    /// inside. If it takes more than `room`, the client is told to ask over TCP.
    pub(crate) fn answer_from(&self, reply: &[u8], room: usize) -> Option<Vec<u8>> {
        let (head, records) = reply.split_at_checked(self.asked.len())?;
        if head[4..6] != [0, 1] || !head[HEADER..].eq_ignore_ascii_case(&self.asked[HEADER..]) {
            return None;
        }
        let mut rest = records;
        for _ in 0..u16::from_be_bytes([head[6], head[7]]) {
            skip_record(&mut rest)?;
        }
        let mut packet = self.response(head[3] & 0xf);
        if reply.len() - rest.len() > room {
            packet[2] |= TRUNCATED;
        } else {
            // The records keep their offsets, so the pointers in their names still hold.
            packet[6..8].copy_from_slice(&head[6..8]);
            packet.extend(&records[..records.len() - rest.len()]);
        }
        Some(packet)
    }

    pub(crate) fn failure(&self) -> Vec<u8> {
        self.response(SERVER_FAILURE)
    }

    fn response(&self, code: u8) -> Vec<u8> {
        let mut packet = self.asked.clone();
        // An authoritative response, from a server that offers recursion.
        packet[2] = 0x84 | (packet[2] & 1);
        packet[3] = 0x80 | code;
        packet[6..HEADER].fill(0);
        packet
    }

    /// `None` says that the name does not exist. A name that does has only an A record.
    pub(crate) fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let mut packet = self.response(if address.is_none() { NO_SUCH_NAME } else { 0 });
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

fn skip_record(bytes: &mut &[u8]) -> Option<()> {
    while let length @ 1.. = usize::from(*bytes.split_off_first()?) {
        // A pointer has a second byte, and ends the name.
        bytes.split_off(..if length > 63 { 1 } else { length })?;
        if length > 63 {
            break;
        }
    }
    let fixed = bytes.split_off(..10)?;
    let data = u16::from_be_bytes([fixed[8], fixed[9]]);
    bytes.split_off(..usize::from(data)).map(drop)
}
