"""The names of the library's tables, and the few SQL fragments that both engines use.

The classes in `models/` describe each table.
"""

from django_actors.records import ReplyTo

INSTANCE = "django_actors_instance"
MESSAGE = "django_actors_message"
DELIVERY = "django_actors_delivery"
#: Rate-limit rows.
GATE = "django_actors_gate"
#: Pending promotions: order groups that may need a new first delivery.
VACANCY = "django_actors_vacancy"
PRUNED_KEY = "django_actors_prunedkey"
KEY_HASH = "django_actors_keyhash"
PAUSED_CHANNEL = "django_actors_pausedchannel"


#: Selects the hash that is kept for an idempotency key after its message or delivery is deleted.
#: The parameter is the key's digest.
HASH_OF_KEY = f"SELECT id FROM {KEY_HASH} WHERE digest = %s"


#: The columns that say which actor and operation receive the report, which is a message that tells
#: how a message or a delivery ended.
REPLY_COLUMNS = "reply_type", "reply_id", "reply_operation", "reply_arguments"
NO_REPLY: dict[str, str | None] = dict.fromkeys(REPLY_COLUMNS)
#: Column values that cancel the report. `reply_operation` is kept, so that a repeat of the original
#: enqueue can still be recognized.
DROPPED_REPLY = dict.fromkeys(["reply_type", "reply_id", "reply_arguments"])


def reply_columns(reply_to: ReplyTo | None) -> dict[str, str | None]:
    """Return the values of `REPLY_COLUMNS` for a new row."""
    return dict(zip(REPLY_COLUMNS, reply_to, strict=True)) if reply_to else NO_REPLY
