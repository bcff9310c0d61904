//! Address ranges as Go has them, where `::ffff:10.0.0.1` is the same as `10.0.0.1`.

use std::net::IpAddr;

/// A range's first and last address.
pub(super) fn range(cidr: &str) -> Result<[IpAddr; 2], String> {
    let parse = || {
        let (address, length) = cidr.split_once('/')?;
        let length: u32 = length.parse().ok().filter(|_| !length.starts_with('+'))?;
        let address: IpAddr = address.parse().ok()?;
        let (bits, width) = (bits(address), if address.is_ipv4() { 32_u32 } else { 128 });
        let host = !u128::MAX.unbounded_shl(width.checked_sub(length)?);
        Some([bits & !host, bits | host].map(|bits| IpAddr::V6(bits.into()).to_canonical()))
    };
    parse().ok_or_else(|| format!("`{cidr}` is no address or range, such as 10.0.0.0/8"))
}

pub(super) fn contains(cidr: &str, inner: &str) -> Result<bool, String> {
    let [first, last] = range(cidr)?;
    let ends = match inner.parse::<IpAddr>() {
        Ok(address) => [address.to_canonical(); 2],
        Err(_) => range(inner)?,
    };
    let holds = |end: IpAddr| {
        end.is_ipv4() == first.is_ipv4() && (bits(first)..=bits(last)).contains(&bits(end))
    };
    Ok(ends.into_iter().all(holds))
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
