"""What the bank, its callers, the conductor and the checker agree on."""

import base64
import zlib

ACCOUNTS = [f"a{number}" for number in range(24)]
OPENING_BALANCE = 5_000
CALLERS = [f"caller{number}" for number in range(3)]
RECEIVER = "receiver"
CLERK = "clerk"
SUMMARIES = "summaries"
PROBER = "prober"
SHIPPER = "shipper"
PARCELS = "parcels"
PORTER = "porter"
WATCHER = "watcher"
#: Those that are killed and frozen, as the callers are.
SIDE_LOADS = [CLERK, SHIPPER, PORTER]

THREADS = 2
SENDERS = 2
#: The `max_in_flight` of the parcels' channel.
SLOTS = 3
TURN_TIMEOUT = 2
CLAIM_TTL = 2
LONG_FREEZE = max(TURN_TIMEOUT, CLAIM_TTL) + 1.5
#: No probe waits longer. It leaves room for one that a worker had in hand when it was frozen.
LONGEST_WAIT = LONG_FREEZE + 2.5

#: For secrets: the new one, and the old.
KEYS = [base64.urlsafe_b64encode(word * 8).decode() for word in (b"new.", b"old.")]

DELAY = 0.2
RINGS = 3


def digest_rows(key):
    return [f"{key}.{number}" for number in range(3)]


def extend_trail(trail, kind, key):
    """A checksum of an account's turns, in order."""
    return zlib.crc32(f"{kind} {key}".encode(), trail)
