//! The nftables rules inside the sandbox, which hand chosen TCP connections to the relay's
//! listeners with their destination intact. They grant nothing: the relay checks each connection.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use launch::{
    Error, Result, cause,
    host::{denial, gvisor_lacks, sysctl_is},
    spec::Hosts,
};
use libc::{NFT_REG_1, NFT_REG_2};
use nix::errno::Errno;

use super::{
    allowlist::Allowlist,
    names,
    netlink::{Attrs, Requests},
    rules::ports,
};

const TABLE: &str = "hutch";
const CHAIN: &str = "divert";
const MANGLE_PRIORITY: i32 = -150;
const LIST_ELEMENT: u16 = 1;
const VALUE: u16 = 1;
const EVERYWHERE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    IpAddr::V6(Ipv6Addr::UNSPECIFIED),
];

/// TCP packets for an address range and, if it is given, a port.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Match(IpAddr, u8, Option<u16>);

/// The supervisor keeps this, so the relay holds nothing that changes the rules.
pub(crate) struct Diversion {
    pub(super) netfilter: OwnedFd,
    pub(super) listeners: Vec<SocketAddr>,
    pub(super) holds_unlisted: bool,
}

impl Diversion {
    /// Replaces the rules, all in one step.
    pub(crate) fn set(&self, list: &Allowlist) -> Result<()> {
        self.install(list).map_err(|errno| match errno {
            Errno::EMSGSIZE => Error::invalid(
                "--allow-net has too many different ports and addresses; join addresses in ranges",
            ),
            _ => nftables_refused(errno),
        })
    }

    #[inline(never)]
    fn install(&self, list: &Allowlist) -> nix::Result<()> {
        let names = |port| Match(names::FIRST.into(), names::PREFIX, port);
        let everywhere = |port| EVERYWHERE.map(|address| Match(address, 0, port));
        let (mut on_loopback, mut elsewhere) = (Vec::new(), Vec::new());
        let (localhost, localhost6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        for rule in list.rules() {
            for port in ports(rule).iter().copied().map(Some) {
                if rule.hosts == Hosts::Loopback {
                    on_loopback.extend([Match(localhost, 32, port), Match(localhost6, 128, port)]);
                } else if let Hosts::Range(range) = rule.hosts {
                    elsewhere.push(Match(range.address(), range.prefix(), port));
                } else {
                    on_loopback.push(names(port));
                    if rule.hosts == Hosts::Any {
                        elsewhere.extend(everywhere(port));
                    }
                }
            }
        }
        if self.holds_unlisted {
            on_loopback.push(names(None));
            elsewhere = everywhere(None).into();
        }
        for matches in [&mut on_loopback, &mut elsewhere] {
            matches.sort_unstable();
            matches.dedup();
        }
        let own = [Match(localhost, 8, None), Match(localhost6, 128, None)];

        let mut batch = Requests::default();
        let subsystem = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
        batch.add(libc::NFNL_MSG_BATCH_BEGIN, 0, &subsystem, Attrs::default());
        for &listener in &self.listeners {
            let family = match listener {
                SocketAddr::V4(_) => libc::NFPROTO_IPV4,
                SocketAddr::V6(_) => libc::NFPROTO_IPV6,
            };
            let mut add = |kind: i32, flags, fields| {
                let kind = libc::NFNL_SUBSYS_NFTABLES << 8 | kind;
                batch.add(kind, flags, &[family as u8, 0, 0, 0], fields);
            };
            let table = Attrs::default().text(1, TABLE);
            let hook = numbers(&[libc::NF_INET_PRE_ROUTING, MANGLE_PRIORITY]);
            let chain = table.clone().text(3, CHAIN).nested(4, hook);
            let in_chain = table.clone().text(2, CHAIN);
            add(libc::NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, table);
            add(libc::NFT_MSG_NEWCHAIN, libc::NLM_F_CREATE, chain);
            add(libc::NFT_MSG_DELRULE, 0, in_chain.clone());
            // The rest of loopback stays the sandbox's own, however wide an allowed range is.
            for (matches, to) in [
                (&on_loopback[..], Some(listener)),
                (&own[..], None),
                (&elsewhere[..], Some(listener)),
            ] {
                let is_of_family = |it: &&Match| it.0.is_ipv4() == listener.is_ipv4();
                for wanted in matches.iter().filter(is_of_family) {
                    let rule = NftRule::default().matching(wanted).diverting(family, to);
                    let (flags, fields) =
                        (libc::NLM_F_CREATE | libc::NLM_F_APPEND, in_chain.clone());
                    add(libc::NFT_MSG_NEWRULE, flags, fields.nested(4, rule.0));
                }
            }
        }
        batch.add(libc::NFNL_MSG_BATCH_END, 0, &subsystem, Attrs::default());
        batch.send(self.netfilter.as_fd())
    }
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// A list of expressions. Their attributes are numbered as in `linux/netfilter/nf_tables.h`.
#[derive(Default)]
struct NftRule(Attrs);

fn value(bytes: &[u8]) -> Attrs {
    Attrs::default().bytes(VALUE, bytes)
}

/// Attributes that are numbered from 1.
fn numbers(values: &[i32]) -> Attrs {
    let numbered = (1..).zip(values);
    numbered.fold(Attrs::default(), |all, (kind, &it)| all.number(kind, it))
}

impl NftRule {
    fn matching(self, &Match(address, prefix, port): &Match) -> Self {
        let destination_at = if address.is_ipv4() { 16 } else { 24 };
        let mut address = octets(address);
        let mask =
            &(u128::MAX.unbounded_shl(128 - u32::from(prefix))).to_be_bytes()[..address.len()];
        address.iter_mut().zip(mask).for_each(|(a, m)| *a &= m);
        let rule = self
            .load(libc::NFT_PAYLOAD_NETWORK_HEADER, destination_at, mask.len())
            .mask(mask)
            .equals(&address)
            .then("meta", numbers(&[NFT_REG_1, libc::NFT_META_L4PROTO]))
            .equals(&[libc::IPPROTO_TCP as u8]);
        let Some(port) = port else { return rule };
        rule.load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2)
            .equals(&port.to_be_bytes())
    }

    /// Without a listener, the packet goes its usual way.
    fn diverting(mut self, family: i32, listener: Option<SocketAddr>) -> Self {
        if let Some(listener) = listener {
            self = self
                .set(NFT_REG_1, value(&octets(listener.ip())))
                .set(NFT_REG_2, value(&listener.port().to_be_bytes()))
                .then("tproxy", numbers(&[family, NFT_REG_1, NFT_REG_2]));
        }
        let accept = numbers(&[libc::NF_ACCEPT]);
        self.set(libc::NFT_REG_VERDICT, Attrs::default().nested(2, accept))
    }

    fn load(self, header: i32, offset: i32, length: usize) -> Self {
        let load = numbers(&[NFT_REG_1, header, offset, length as i32]);
        self.then("payload", load)
    }

    fn mask(self, mask: &[u8]) -> Self {
        let and = numbers(&[NFT_REG_1, NFT_REG_1, mask.len() as i32]).nested(4, value(mask));
        self.then("bitwise", and.nested(5, value(&vec![0; mask.len()])))
    }

    fn equals(self, bytes: &[u8]) -> Self {
        let test = numbers(&[NFT_REG_1, libc::NFT_CMP_EQ]);
        self.then("cmp", test.nested(3, value(bytes)))
    }

    fn set(self, register: i32, data: Attrs) -> Self {
        self.then("immediate", numbers(&[register]).nested(2, data))
    }

    fn then(self, name: &str, fields: Attrs) -> Self {
        let expression = Attrs::default().text(1, name).nested(2, fields);
        Self(self.0.nested(LIST_ELEMENT, expression))
    }
}

/// Explains a failure to open nftables or to install the relay's rules.
pub(super) fn nftables_refused(errno: Errno) -> Error {
    const BUILT: &str = "a kernel with CONFIG_NF_TABLES_IPV4, CONFIG_NF_TABLES_IPV6 and \
                         CONFIG_NFT_TPROXY";
    let why = gvisor_lacks("tproxy").unwrap_or_else(|| match errno {
        Errno::EPERM | Errno::EACCES => denial(),
        Errno::ENOMEM | Errno::ENOBUFS | Errno::EMFILE | Errno::ENFILE => "try again".into(),
        _ if !Path::new("/proc/sys/kernel/modules_disabled").exists() => {
            format!("this kernel lacks it and takes no modules; boot {BUILT}")
        }
        _ if sysctl_is("kernel/modules_disabled", "1") => {
            "kernel.modules_disabled is 1; list nft_tproxy in /etc/modules-load.d and reboot".into()
        }
        _ => format!(
            "run `sudo modprobe nft_tproxy`, on the host if this is a container; if there is no \
             such module, boot {BUILT}"
        ),
    });
    Error::unsupported(format!(
        "--allow-net needs nftables with tproxy ({}): {why}",
        cause(errno)
    ))
}
