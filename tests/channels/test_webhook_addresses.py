"""Addresses are only judged here. Nothing connects anywhere but to the test's own listener."""

import socket

import pytest

from django_actors.channels.webhook.exchange import is_allowed
from tests.channels.receivers import answers

NOT_PUBLIC = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254
    172.16.0.1 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 224.0.0.1 239.1.1.1
    240.0.0.1 255.255.255.255
    :: ::1 ::7f00:1 ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::ffff:0:a00:1 64:ff9b::a00:1
    64:ff9b::e000:1 64:ff9b:1::808:808 100::1 2001::1 2001:db8::1 2002:7f00:1:: 2002:a9fe:1::
    3fff::1 fc00::1 fd00::1 fe80::1 fe80::1%lo fec0::1 ff02::1 ff0e::1
"""
PUBLIC = """
    8.8.8.8 100.128.0.1 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808 2002:808:808::
"""


def test_only_public_addresses_are_allowed():
    assert [each for each in NOT_PUBLIC.split() if is_allowed(each)] == []
    assert [each for each in PUBLIC.split() if not is_allowed(each)] == []


def test_the_setting_adds_networks_and_no_more(actors_settings):
    actors_settings(WEBHOOK_ALLOWED_NETWORKS=["10.1.0.0/16", "fd00::/8"])
    assert all(map(is_allowed, ["10.1.2.3", "::ffff:10.1.2.3", "fd00::1", "8.8.8.8"]))
    assert not any(map(is_allowed, ["10.2.0.1", "127.0.0.1", "fc00::1", "64:ff9b::a01:203"]))


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f000001", "[::ffff:127.0.0.1]"],
)
def test_loopback_is_refused_however_it_is_spelt(listen, post, actors_settings, host):
    actors_settings(WEBHOOK_ALLOWED_NETWORKS=[])
    receiver = listen(answers(200))
    row = post(f"http://{host}:{receiver.port}/")
    assert (row.status, receiver.connections) == ("pending", 0)
    assert "WEBHOOK_ALLOWED_NETWORKS" in row.error


def test_a_name_is_resolved_once_so_that_it_cannot_change_after_the_check(listen, post, resolves):
    receiver, asked = listen(answers(200)), []
    resolves(lambda host: asked.append(host) or ["127.0.0.1"])
    assert post(f"http://hooks.test:{receiver.port}/").status == "success"
    assert asked == ["hooks.test"]


@pytest.mark.parametrize("first_is", ["forbidden", "allowed", "down"])
def test_each_address_of_a_name_is_judged_and_tried(
    listen, post, actors_settings, monkeypatch, closed_port, first_is
):
    first, second = listen(answers(201), host="127.0.0.2"), listen(answers(202))
    found = [first.server_address, second.server_address]
    if first_is == "down":
        found[0] = "127.0.0.1", closed_port
    if first_is == "allowed":
        actors_settings(WEBHOOK_ALLOWED_NETWORKS=["127.0.0.0/8"])
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda *args, **kwargs: [(socket.AF_INET, socket.SOCK_STREAM, 6, "", to) for to in found],
    )
    row = post(f"http://hooks.test:{second.port}/")
    assert row.result == {"status": 201 if first_is == "allowed" else 202}
