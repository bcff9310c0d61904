//! The loopback addresses that stand for allowed names inside the sandbox. Nothing is looked up
//! until a connection arrives, so a query for an address carries nothing out.

use std::{
    collections::{HashMap, VecDeque},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

pub(crate) const FIRST: Ipv4Addr = Ipv4Addr::new(127, 64, 0, 0);
pub(crate) const PREFIX: u8 = 10;

/// The range without its first address, where the relay listens, and its last, the broadcast.
const ADDRESSES: u32 = (1 << (32 - PREFIX)) - 2;
/// A wildcard allows names without end, so the oldest are forgotten.
const REMEMBERED: usize = 16_384;

#[derive(Default)]
pub(super) struct NameTable {
    addresses: HashMap<Arc<str>, Ipv4Addr>,
    names: HashMap<Ipv4Addr, Arc<str>>,
    by_age: VecDeque<Ipv4Addr>,
    next: u32,
}

impl NameTable {
    pub(super) fn address_of(&mut self, name: &str) -> Ipv4Addr {
        if let Some(&address) = self.addresses.get(name) {
            return address;
        }
        if self.by_age.len() == REMEMBERED
            && let Some(oldest) = self.by_age.pop_front()
            && let Some(name) = self.names.remove(&oldest)
        {
            self.addresses.remove(&name);
        }
        let address = Ipv4Addr::from_bits(FIRST.to_bits() + 1 + self.next);
        self.next = (self.next + 1) % ADDRESSES;
        let name = Arc::<str>::from(name);
        self.addresses.insert(Arc::clone(&name), address);
        self.names.insert(address, name);
        self.by_age.push_back(address);
        address
    }

    pub(super) fn name_at(&self, address: IpAddr) -> Option<Arc<str>> {
        match address {
            IpAddr::V4(address) => self.names.get(&address).cloned(),
            IpAddr::V6(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_is_forgotten_and_never_mistaken_for_another() {
        let mut names = NameTable::default();
        let first = names.address_of("first.test");
        assert_eq!(names.address_of("first.test"), first);
        assert_eq!(names.name_at(first.into()).as_deref(), Some("first.test"));
        for number in 0..REMEMBERED {
            assert_ne!(names.address_of(&format!("{number}.test")), first);
        }
        assert_eq!(names.name_at(first.into()), None);
        assert_eq!(names.addresses.len(), REMEMBERED);
    }
}
