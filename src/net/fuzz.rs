//! What must hold for any DNS query, TLS hello or HTTP head that a sandbox sends.

use std::net::Ipv4Addr;

use super::{
    dns::DnsQuery,
    forward::Forwarding,
    greeting::{Inspection, Inspector},
    host_check::HostCheck,
};

/// Says whether the bytes are a query.
pub fn dns(bytes: &[u8]) -> bool {
    let Some(query) = DnsQuery::parse(bytes) else {
        return false;
    };
    let is_tame = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b'?');
    assert!(query.name.len() <= 253 && query.name.bytes().all(is_tame));
    let denial = query.answer(None);
    assert_eq!(denial[..2], bytes[..2]);
    assert_eq!(denial[12..], bytes[12..denial.len()]);
    let answer = query.answer(Some(Ipv4Addr::LOCALHOST));
    assert_eq!(answer.len(), denial.len() + 16 * usize::from(answer[7]));
    assert!(answer.len() <= 512);
    assert!(DnsQuery::parse(&answer).is_none(), "answers would loop");
    // What follows the question stands for the host's records.
    if let Some(relayed) = query.answer_from(bytes, 512) {
        assert!(relayed.len() <= 512 && bytes[12..].starts_with(&relayed[12..]));
    }
    assert_eq!(query.answer_from(&answer, 512), Some(answer));
    assert_eq!(
        DnsQuery::parse(&query.for_host([0; 2])).unwrap().name,
        query.name
    );
    true
}

/// Says whether the bytes may go to `a.test`.
pub fn greeting(bytes: &[u8]) -> bool {
    let inspect = |bytes: &[u8]| Inspector::new("a.test").inspect(bytes);
    let whole = inspect(bytes);
    forwarded(bytes);
    if let Inspection::Refuse(why) = &whole {
        assert!(why.len() < 1200 && why.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    }
    // Bytes that are not yet plainly TLS or HTTP pass, since other protocols must not wait.
    let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap();
    let is_http = first_line.starts_with(b"GET /")
        && !first_line.trim_ascii_end().iter().any(u8::is_ascii_control);
    let is_known = is_http || bytes.starts_with(&[22, 3]);
    for end in (0..bytes.len()).step_by(bytes.len() / 32 + 1) {
        match inspect(&bytes[..end]) {
            Inspection::NeedMore | Inspection::Undecided => {}
            Inspection::Pass if !is_known => {}
            early => assert_eq!(early, whole, "after {end} bytes"),
        }
    }
    // No header hides the Host that follows it.
    let mut head = b"GET / HTTP/1.1\r\n".to_vec();
    for line in bytes.split(|&byte| byte == b'\n') {
        if !matches!(line, b"" | b"\r") {
            head.extend([line, b"\n"].concat());
        }
    }
    head.extend(b"Host: b.test\r\n\r\n");
    assert!(matches!(inspect(&head), Inspection::Refuse(_)));
    let _ = HostCheck::new("a.test").pass(bytes);
    !matches!(whole, Inspection::NeedMore | Inspection::Refuse(_))
}

/// A proxy gets at most one request, for `a.test`, however the bytes are split.
fn forwarded(bytes: &[u8]) {
    let forwarding = Forwarding {
        authority: "a.test".into(),
        login: None,
        failure: String::new(),
    };
    let rewrite = |bytes: &[u8], step: usize| {
        let mut rewriter = forwarding.request();
        let pieces = bytes.chunks(step).map(|piece| rewriter.rewrite(piece).ok());
        Some(pieces.collect::<Option<Vec<_>>>()?.concat())
    };
    let _ = forwarding.response().rewrite(bytes);
    let Some(sent) = rewrite(bytes, usize::MAX).filter(|sent| !sent.is_empty()) else {
        return;
    };
    assert_eq!(rewrite(bytes, bytes.len() / 64 + 1).as_ref(), Some(&sent));
    let target = sent.split(|&byte| byte == b' ').nth(1).unwrap();
    assert!(target.starts_with(b"http://a.test/"));
    // Read again, all of it is that one request.
    if let Some(again) = rewrite(&sent, usize::MAX) {
        assert_eq!(again, sent);
    }
}
