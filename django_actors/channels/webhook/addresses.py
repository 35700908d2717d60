"""Which IP addresses a webhook may go to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from django_actors.conf import settings

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
#: `is_global` passes these, on some or all of the Python versions that are supported.
_SPECIAL = [
    ip_network("168.63.129.16/32"),  # Azure's services for the host
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("2001::/23"),  # protocol assignments, Teredo among them
    ip_network("3fff::/20"),  # documentation
]


def is_allowed(resolved: str) -> bool:
    """Judge an address as the resolver gives it, so that the URL's spelling of it cannot matter."""
    address = ip_address(resolved)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    listed = any(address in network for network in settings.WEBHOOK_ALLOWED_NETWORKS)
    return listed or _is_public(address)


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return _is_public(IPv4Address(address.packed[-4:]))
        if address.sixtofour:
            return _is_public(address.sixtofour)
        if address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _SPECIAL)
    return address.is_global and not special
