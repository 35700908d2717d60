"""Rows as the hot statements read and write them: JSON stays text until something needs it."""

from django_actors.records import ReplyTo

INSTANCE = "django_actors_instance"
MESSAGE = "django_actors_message"
DELIVERY = "django_actors_delivery"
GATE = "django_actors_gate"
VACANCY = "django_actors_vacancy"
PRUNED_KEY = "django_actors_prunedkey"
KEY_HASH = "django_actors_keyhash"
PAUSED_CHANNEL = "django_actors_pausedchannel"


ACTOR = "actor_type = %s AND actor_id = %s"
#: Selects the id of the hash that a pruned key has left. It takes the key's digest.
HASH_OF_KEY = f"SELECT id FROM {KEY_HASH} WHERE digest = %s"


REPLY_COLUMNS = "reply_type", "reply_id", "reply_operation", "reply_arguments"
NO_REPLY: dict[str, str | None] = dict.fromkeys(REPLY_COLUMNS)
#: For a report that is no longer owed. The operation's name stays, so a resend can be recognized.
DROPPED_REPLY = dict.fromkeys(["reply_type", "reply_id", "reply_arguments"])


def reply_columns(reply_to: ReplyTo | None) -> dict[str, str | None]:
    return dict(zip(REPLY_COLUMNS, reply_to, strict=True)) if reply_to else NO_REPLY
