from typing import Any, NamedTuple


class DeliveryRow(NamedTuple):
    """The columns that a claim reads, as the driver gives them."""

    id: int
    delivery_id: Any
    channel: str
    recipient: str
    payload: str
    fields_set: str | None
    idempotency_key: str | None
    digest_key: str | None
    digest_id: Any
    priority: int
    order_key: str | None
    fairness_key: str
    track: int
    status: str
    attempts: int
    failures: str | None
    created_at: Any
    next_attempt_at: Any
    expires_at: Any
    interrupted_at: Any
    claimed_by: Any
    claimed_at: Any
    claim_expires_at: Any
    claim_count: int
    lost_claims: int
    carried: str | None
    trace: str | None
