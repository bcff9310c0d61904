//! The allowlist's decisions, as tables. Only the proxy tests connect, and only to loopback.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv4Addr, TcpListener},
    thread,
};

use launch::spec::HostRule;

use super::{
    dns::DnsQuery,
    greeting::{Inspection, Inspector},
    host_check::HostCheck,
    proxy::Proxies,
    public::is_public,
    rules::{allows_address, allows_name},
    upstream::{in_hosts_file, permitted},
};
use crate::fuzz::dice::Dice;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_rule_has_one_spelling() {
    for (text, spelled) in [
        ("PyPI.org.", "pypi.org"),
        ("*.Example.com:8443", "*.example.com:8443"),
        ("BÜCHER.example", "xn--bcher-kva.example"),
        ("例え。テスト", "xn--r8jz45g.xn--zckzah"),
        ("*:22", "*:22"),
        ("10.0.0.0/8:5432", "10.0.0.0/8:5432"),
        ("[2001:DB8::1]:443", "[2001:db8::1]:443"),
        ("[fd00::]/8", "[fd00::/8]"),
        ("127.0.0.1:80", "localhost:80"),
        ("[::1]:80", "localhost:80"),
    ] {
        let rule: HostRule = text.parse().unwrap();
        assert_eq!(rule.to_string(), spelled);
        assert_eq!(spelled.parse(), Ok(rule));
    }
}

#[test]
fn a_wrong_rule_says_what_to_write() {
    for (text, advice) in [
        ("https://pypi.org/simple", "write \"pypi.org\""),
        ("pypi.org/simple", "leave out the path"),
        ("a.org,b.org", "of its own"),
        ("*pypi.org", "*.example.com"),
        ("a..org", "a name such as"),
        ("", "a name such as"),
        ("0x7f.0x1", "a name such as"),
        ("a.org:0", "1 to 65535"),
        ("a.org:https", "1 to 65535"),
        ("2001:db8::1", "brackets"),
        ("localhost", "localhost:11434"),
        ("127.0.0.2:80", "localhost:PORT"),
        ("0.0.0.0:80", "localhost:PORT"),
        ("10.1.2", "not an address"),
        ("10.0.0.0/33", "not an address"),
        ("10.1.2.3/8", "start of its range"),
        ("[::ffff:10.0.0.1]", "as IPv4"),
    ] {
        let message = text.parse::<HostRule>().unwrap_err();
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn a_rule_allows_its_hosts_and_ports_and_no_others() {
    for (rule, host, port, allowed) in [
        ("a.org", "A.org.", 443, true),
        ("a.org", "a.org", 80, true),
        ("a.org", "a.org", 22, false),
        ("a.org:22", "a.org", 443, false),
        ("a.org", "x.a.org", 443, false),
        ("*.a.org", "y.x.a.org", 443, true),
        ("*.a.org", "a.org", 443, false),
        ("*.a.org", "xa.org", 443, false),
        ("*.a.org", "x?.a.org", 443, false),
        ("*", "b.org", 443, true),
        ("*", "b.org", 25, false),
        ("*", "11.0.0.1", 443, true),
        ("*", "169.254.169.254", 80, false),
        ("10.0.0.0/8", "10.255.255.255", 80, true),
        ("10.0.0.0/8", "::ffff:10.0.0.1", 80, true),
        ("10.0.0.0/8", "11.0.0.0", 80, false),
        ("10.0.0.0/8", "a00::", 80, false),
        ("0.0.0.0/0", "127.0.0.1", 80, false),
        ("0.0.0.0/0", "0.0.0.0", 80, false),
        ("[fd00::/8]:5", "fdff::1", 5, true),
        ("[fd00::1]", "fd00::2", 80, false),
    ] {
        let rule: HostRule = rule.parse().unwrap();
        let verdict = match host.parse() {
            Ok(address) => allows_address(&rule, address, port),
            Err(_) => allows_name(&rule, host, port),
        };
        assert_eq!(verdict, allowed, "{rule} on {host}:{port}");
    }
}

#[test]
fn special_addresses_are_not_public_in_any_form() {
    let special = "0.1.2.3 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 168.63.129.16 169.254.169.254 \
        172.16.0.0 172.31.255.255 192.0.0.192 192.0.2.1 192.88.99.1 192.168.0.1 198.19.255.255 \
        198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::11.0.0.1 \
        ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::11.0.0.1 100::1 2001::b00:1 2001:db8::1 \
        2002:a00:1:: 3fff::1 5f00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
    let public = "11.0.0.1 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.20.0.0 \
        223.255.255.255 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2001:200::1 2002:b00:1:: 2a00::1";
    for (addresses, expected) in [(special, false), (public, true)] {
        for address in addresses.split_whitespace() {
            assert_eq!(is_public(ip(address)), expected, "{address}");
        }
    }
}

#[test]
fn a_name_keeps_only_its_public_or_allowed_addresses() {
    let found = [ip("10.0.0.1"), ip("11.0.0.1"), ip("192.168.0.1")];
    assert_eq!(permitted("a.org", &found, &[]).unwrap(), [found[1]]);
    let private = ["10.0.0.0/8".parse().unwrap()];
    assert_eq!(permitted("a.org", &found, &private).unwrap(), found[..2]);
    let refusal = permitted("a.org", &found[2..], &private).unwrap_err();
    assert!(refusal.contains("--allow-private 192.168.0.1"));
}

#[test]
fn the_hosts_file_gives_addresses() {
    let file = b"10.0.0.1 x DB.corp\n# 10.0.0.2 db.corp\n10.0.0.3 y # db.corp\nfd00::1\tdb.corp\n";
    assert_eq!(
        in_hosts_file(file, "db.corp"),
        [ip("10.0.0.1"), ip("fd00::1")]
    );
}

fn question(name: &[u8], kind: u8) -> Vec<u8> {
    [b"id\x01\0\0\x01\0\0\0\0\0\0", name, &[0, 0, kind, 0, 1]].concat()
}

#[test]
fn a_dns_answer_repeats_the_question() {
    let address = Some(Ipv4Addr::new(127, 64, 0, 1));
    let record = b"\xc0\x0c\0\x01\0\x01\0\0\0\x01\0\x04\x7f\x40\0\x01";
    for (kind, address, code, records) in [(1, address, 0, 1), (28, address, 0, 0), (1, None, 3, 0)]
    {
        let asked = question(b"\x01A\x03oRg", kind);
        let query = DnsQuery::parse(&[&asked[..], b"additional"].concat()).unwrap();
        assert_eq!((&*query.name, query.kind), ("a.org", kind.into()));
        let header = [b'i', b'd', 0x85, 0x80 | code, 0, 1, 0, records, 0, 0, 0, 0];
        let expected = [&header[..], &asked[12..], &record.repeat(records.into())].concat();
        assert_eq!(query.answer(address), expected);
    }
}

#[test]
fn a_malformed_dns_query_is_dropped_and_an_odd_name_is_tamed() {
    let whole = question(b"\x03a.\x1b\x03org", 1);
    assert_eq!(DnsQuery::parse(&whole).unwrap().name, "a??.org");
    assert!((0..whole.len()).all(|end| DnsQuery::parse(&whole[..end]).is_none()));
    assert!(DnsQuery::parse(&question(b"\xc0\x0c", 1)).is_none());
    assert!(DnsQuery::parse(&question(&b"\x01a".repeat(128), 1)).is_none());
    assert!(DnsQuery::parse(&DnsQuery::parse(&whole).unwrap().answer(None)).is_none());
}

fn sized(width: usize, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u64).to_be_bytes()[8 - width..], body].concat()
}

fn tls_hello(names: &[&str], record_size: usize) -> Vec<u8> {
    let mut extensions = vec![0, 43, 0, 3, 2, 3, 4];
    for name in names {
        let list = sized(2, &[vec![0], sized(2, name.as_bytes())].concat());
        extensions.extend([vec![0, 0], sized(2, &list)].concat());
    }
    let hello = [
        &[3; 34][..],
        &[0, 0, 2, 19, 1, 1, 0],
        &sized(2, &extensions),
    ]
    .concat();
    let handshake = [vec![1], sized(3, &hello)].concat();
    let records = handshake.chunks(record_size);
    records
        .flat_map(|part| [vec![22, 3, 1], sized(2, part)].concat())
        .collect()
}

#[test]
fn a_greeting_must_name_the_allowed_host_however_it_is_split() {
    for (greeting, passes) in [
        (tls_hello(&["A.org"], 999), true),
        (tls_hello(&["a.org"], 1), true),
        (tls_hello(&[], 999), true),
        (tls_hello(&["b.org"], 999), false),
        (tls_hello(&["b.org"], 3), false),
        (tls_hello(&["a.org", "b.org"], 999), false),
        (b"\x16\x03\x01\0\x05\x01\0\0\x01x".into(), false),
        ("GET / HTTP/1.1\r\nHost: A.org.:80\r\n\r\n".into(), true),
        ("GET /?http://b.org HTTP/1.0\r\n\r\n".into(), true),
        (
            "GET http://a.org/ HTTP/1.1\r\nHost: a.org\r\n\r\n".into(),
            true,
        ),
        ("\r\nPUT / HTTP/1.1\nhOST:b.org\n\n".into(), false),
        (
            "GET / HTTP/1.1\r\nHost: a.org\r\nHost: b.org\r\n\r\n".into(),
            false,
        ),
        ("GET / HTTP/1.1\r\nHost: a.org\r\n .b.org\r\n".into(), false),
        (
            "GET http://b.org/ HTTP/1.1\r\nHost: a.org\r\n\r\n".into(),
            false,
        ),
        ("GET / HTTP/1.1\r\nHost : b.org\r\n".into(), false),
        ("GET  /a b HTTP/1.1\r\nHost: b.org\r\n\r\n".into(), false),
        ("CONNECT b.org:443 HTTP/1.1\r\n\r\n".into(), false),
    ] {
        let (inspector, shown) = (Inspector::new("a.org"), greeting.escape_ascii());
        for end in 0..greeting.len() {
            assert_eq!(
                inspector.inspect(&greeting[..end]),
                Inspection::NeedMore,
                "{shown} at {end}"
            );
        }
        let verdict = inspector.inspect(&greeting);
        assert_ne!(verdict, Inspection::NeedMore, "{shown}");
        assert_eq!(!matches!(verdict, Inspection::Refuse(_)), passes, "{shown}");
    }
}

#[test]
fn other_protocols_pass_at_once() {
    let greetings: [&[u8]; 7] = [
        b"SSH-2.0-x\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"EHLO b.org\r\n",
        b"GET key\r\n",
        b"PING",
        b"\x16\0\0\0",
        b"PRI * HTTP/2.0\r\n\r\n",
    ];
    for greeting in greetings {
        assert_eq!(HostCheck::new("a.org").pass(greeting), Ok(greeting.into()));
    }
}

#[test]
fn each_request_of_a_connection_must_name_the_host_however_they_are_split() {
    let other = "GET / HTTP/1.1\r\nHost: b.org\r\n\r\n";
    let start = "POST / HTTP/1.1\r\nHost: a.org\r\n";
    let sized = format!("{start}Content-Length: {}\r\n\r\n{other}", other.len());
    let chunks = format!("{:x}\r\n{other}\r\n0\r\n\r\n", other.len());
    let chunked = format!("{start}Transfer-Encoding: chunked\r\n\r\n{chunks}");
    let (bare, mut dice) = (format!("{start}\r\n"), Dice::new());
    for _ in 0..500 {
        let fine =
            String::from_iter((0..dice.below(4)).map(|_| dice.pick(&[&*sized, &chunked, &bare])));
        let (mut check, size) = (HostCheck::new("a.org"), dice.below(90) + 1);
        let mut pass = |text: &str| {
            let pieces = text.as_bytes().chunks(size).map(|it| check.pass(it));
            pieces.collect::<Result<Vec<_>, _>>().map(|it| it.concat())
        };
        assert_eq!(pass(&fine), Ok(fine.clone().into()));
        assert!(pass(other).unwrap_err().contains("b.org"));
    }
}

#[test]
fn an_endless_greeting_is_refused() {
    let endless = format!("GET /{}", "x".repeat(70_000));
    let verdict = Inspector::new("a.org").inspect(endless.as_bytes());
    assert!(matches!(verdict, Inspection::Refuse(_)));
}

fn proxies(variables: &[(&str, &str)]) -> Proxies {
    Proxies::read(|name| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned()))
}

#[test]
fn the_proxy_variables_choose_the_route() {
    let exceptions = "corp.org, .b.org,c.org:22,10.0.0.0/8,fd00::22";
    let proxies = proxies(&[
        ("https_proxy", "x"),
        ("ALL_PROXY", "y"),
        ("NO_PROXY", exceptions),
    ]);
    for (host, port, variable) in [
        ("a.org", 443, Some("https_proxy")),
        ("a.org", 80, Some("ALL_PROXY")),
        ("x.corp.org", 443, None),
        ("xcorp.org", 443, Some("https_proxy")),
        ("b.org", 443, None),
        ("c.org", 22, None),
        ("c.org", 443, Some("https_proxy")),
        ("10.1.1.1", 443, None),
        ("fd00::22", 22, None),
        ("127.0.0.1", 443, None),
    ] {
        let chosen = proxies
            .choose(host, port, port == 80)
            .map(|proxy| &*proxy.variable);
        assert_eq!(chosen, variable, "{host}:{port}");
    }
}

#[test]
fn a_tunnel_logs_in_and_keeps_the_servers_first_words() {
    let overlong = format!("HTTP/1.1 200 {}\r\n\r\n", "x".repeat(16 << 10));
    for (reply, expected) in [
        ("HTTP/1.1 200 OK\r\n\r\nwelcome", "welcome"),
        ("HTTP/1.1 407 No\r\n\r\n", "(407)"),
        ("SSH\n\n", "not HTTP"),
        ("HTTP/1.1 2", "no complete answer"),
        (overlong.leak(), "no complete answer"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://me:p%40ss@{}/", listener.local_addr().unwrap());
        let server = thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            let lines = BufReader::new(&client).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            client.write_all(reply.as_bytes()).unwrap();
            head
        });
        let mut said = String::new();
        match proxies(&[("HTTPS_PROXY", &url)])
            .choose("a.org", 25, false)
            .unwrap()
            .reach("a.org", 25, &|| false)
        {
            Ok((mut stream, _)) => drop(stream.read_to_string(&mut said)),
            Err(message) => said = message,
        }
        assert!(
            said.contains(expected) && !said.contains("p%40ss"),
            "{said}"
        );
        let head = server.join().unwrap();
        assert_eq!(head[0], "CONNECT a.org:25 HTTP/1.1");
        assert_eq!(head[2], "Proxy-Authorization: Basic bWU6cEBzcw==");
    }
}
