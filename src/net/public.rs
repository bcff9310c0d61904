//! Which addresses belong to the public internet, after IANA's special-purpose registries.
//! An IPv6 address that carries an IPv4 one is no more public than the one it carries.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),        // this network
    ([10, 0, 0, 0], 8),       // private
    ([100, 64, 0, 0], 10),    // carrier-grade NAT
    ([127, 0, 0, 0], 8),      // loopback
    ([168, 63, 129, 16], 32), // not IANA's: Azure's channel from a guest to its host
    ([169, 254, 0, 0], 16),   // link-local, where clouds serve metadata
    ([172, 16, 0, 0], 12),    // private
    ([192, 0, 0, 0], 24),     // protocol assignments
    ([192, 0, 2, 0], 24),     // documentation
    ([192, 88, 99, 0], 24),   // 6to4 relays
    ([192, 168, 0, 0], 16),   // private
    ([198, 18, 0, 0], 15),    // benchmarking
    ([198, 51, 100, 0], 24),  // documentation
    ([203, 0, 113, 0], 24),   // documentation
    ([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
];

pub(super) fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_public_v4(address.to_bits()),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(bits: u32) -> bool {
    let same = |start| (bits ^ Ipv4Addr::from(start).to_bits()).leading_zeros();
    SPECIAL_V4
        .iter()
        .all(|&(start, prefix)| same(start) < prefix)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let bits = address.to_bits();
    match address.segments() {
        // NAT64
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public_v4(bits as u32),
        // 6to4
        [0x2002, ..] => is_public_v4((bits >> 80) as u32),
        // Protocol assignments, Teredo among them, and documentation
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}
