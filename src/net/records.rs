//! SRV and TXT records, which only the host's resolver has. Such a query leaves the host, so it
//! passes the firewall as a connection to its name on port 53: limits, the policy and the log all
//! see it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use isolate::sys;

use super::{
    dns::DnsQuery,
    firewall::{Admission, Firewall},
};

/// `owner` is the name whose grant covers the query. The answer is at most `room` bytes long.
pub(super) fn look_up(
    firewall: &Arc<Firewall>,
    query: &DnsQuery,
    owner: &str,
    room: usize,
) -> Vec<u8> {
    let Some(admission) = firewall.admit_query(owner).filter(|it| it.clear(None)) else {
        return query.answer(None);
    };
    ask_host(&admission, query, room).unwrap_or_else(|why| {
        admission.refuse(&why);
        query.failure()
    })
}

fn ask_host(admission: &Admission, query: &DnsQuery, room: usize) -> Result<Vec<u8>, String> {
    let failed = |why| format!("could not look up {}: {why}", query.name);
    if admission.has_lost_its_name() {
        return Err(failed("it was revoked"));
    }
    let id = sys::random().map_err(|_| failed("the host has no random numbers"))?;
    let question = query.for_host(id);
    let carry = |packet: &[u8], counter: &AtomicU64| {
        let counted = admission.firewall.state().budget.carry(packet.len());
        counted.map(|()| counter.store(packet.len() as u64, Relaxed))
    };
    carry(&question, &admission.account.sent)?;
    let reply = sys::resolver::exchange(&question);
    let answer = reply.and_then(|reply| query.answer_from(&reply, room));
    let answer = answer.ok_or_else(|| failed("the host's DNS server gave no answer"))?;
    carry(&answer, &admission.account.received).map(|()| answer)
}
