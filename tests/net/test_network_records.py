"""SRV and TXT records of allowed names, as real clients ask for them. No other query leaves."""

import json

import pytest

from harness import PYTHON
from lab import ALLOWED, OTHER, told
from lab_servers import CLUSTER, LONG_TEXT

MONGO = f"""
from pymongo.uri_parser import parse_uri
found = parse_uri("mongodb+srv://{CLUSTER}")
print(found["nodelist"], found["options"]["replicaset"])
"""
RESOLVE = """
import sys, dns.resolver
# A query that is sent again has a record of its own.
own = dns.resolver.get_default_resolver()
own.timeout = own.lifetime = 60
for name, kind in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        print(*dns.resolver.resolve(name + ".", kind))
    except dns.exception.DNSException as error:
        print(type(error).__name__)
"""
SERVICE = f"_mongodb._tcp.{CLUSTER}"


def resolve(online, *questions, options):
    return online.run(*options, "--", PYTHON, "-Ic", RESOLVE, *questions)


@pytest.mark.parametrize("rule", [f"{CLUSTER}:27017", f"*.{ALLOWED}:27017"])
def test_mongodb_finds_its_servers(online, rule):
    outside = online.outside(PYTHON, "-Ic", MONGO).out
    assert outside == f"[('www.{ALLOWED}', 27017)] rs0"
    assert online.run("--allow-net", rule, PYTHON, "-Ic", MONGO).out == outside


def test_no_query_leaves_for_another_name(online, lab):
    result = resolve(online, SERVICE, "SRV", CLUSTER, "TXT", options=("--allow-net", OTHER))
    assert result.out.split() == ["NXDOMAIN", "NXDOMAIN"]
    assert told(result, f"{SERVICE}; to allow it, add --allow-net {CLUSTER}")
    below = (f"x.{CLUSTER}", "TXT", SERVICE, "TXT", f"_a._b.{CLUSTER}", "SRV")
    assert set(resolve(online, *below, options=("--allow-net", CLUSTER)).out.split()) == {
        "NXDOMAIN"
    }
    assert lab.seen("query") == []


@pytest.mark.once
def test_a_long_record_arrives_over_tcp(online):
    found = resolve(online, f"long.{ALLOWED}", "TXT", options=("--allow-net", f"*.{ALLOWED}")).out
    assert found.replace('"', "").replace(" ", "") == LONG_TEXT


@pytest.mark.once
def test_other_records_are_empty_and_only_a_surprise_is_named(online, lab):
    questions = (ALLOWED, "MX", f"_http._tcp.{ALLOWED}", "SRV", ALLOWED, "AAAA")
    result = resolve(online, *questions, options=("--allow-net", ALLOWED))
    assert result.out.split() == ["NoAnswer"] * 3
    assert len(result.messages(ALLOWED)) == len(result.messages("only A, SRV and TXT")) == 1
    assert lab.seen("query") == []


@pytest.mark.once
@pytest.mark.parametrize("allowed", [CLUSTER, OTHER])
def test_a_policy_rules_on_a_query_and_the_log_has_it(online, lab, allowed):
    rules = f'allow if input.action != "connect"\nallow if input.host == "{allowed}"\n'
    policy = online.write("policy.rego", f"package agent.sandbox\n{rules}")
    options = ("--allow-net", CLUSTER, "--policy", policy, "--audit", "log")
    found = resolve(online, SERVICE, "SRV", options=options).out
    assert ("27017" in found) == bool(lab.seen("query")) == (allowed == CLUSTER)
    records = map(json.loads, (online.folder / "log").read_text().splitlines())
    [record] = [it for it in records if it["event"] == "connection"]
    assert (record["host"], record["port"]) == (CLUSTER, 53)
    assert bool(record["sent_bytes"]) == (allowed == CLUSTER)


@pytest.mark.once
@pytest.mark.parametrize(
    "options",
    [
        f"--allow-net {CLUSTER} --max-net-bytes 10B",
        "--ask --ask-timeout 100ms",
    ],
)
def test_no_query_leaves_past_a_limit_or_before_approval(online, lab, options):
    assert "27017" not in resolve(online, SERVICE, "SRV", options=options.split()).out
    assert lab.seen("query") == []
