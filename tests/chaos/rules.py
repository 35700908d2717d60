"""What the bank, its callers, the conductor and the checker agree on."""

import zlib

ACCOUNTS = [f"a{number}" for number in range(24)]
OPENING_BALANCE = 5_000
CALLERS = [f"caller{number}" for number in range(3)]
RECEIVER = "receiver"

THREADS = 2
SENDERS = 2
TURN_TIMEOUT = 2
CLAIM_TTL = 2


def extend_trail(trail, kind, key):
    """A checksum of an account's turns, in order."""
    return zlib.crc32(f"{kind} {key}".encode(), trail)
