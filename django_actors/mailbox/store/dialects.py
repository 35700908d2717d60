"""The mailbox store's SQL that differs between databases.

Three things differ: how to read an index efficiently, for one actor or for many, how to insert an
actor's row without waiting for another transaction, and how to take the actor's *wait lock*. The
wait lock is a named lock in which the callers of a busy actor queue; `mailbox.wait_lock` explains
why.

In the SQL fragments here, `i` is the alias of the instance table, which has one row for each actor.
"""

import hashlib
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from itertools import chain, compress
from typing import NamedTuple

from django.db import Error, IntegrityError

from django_actors.codec import dumps
from django_actors.db import Busy, Database
from django_actors.db.fields import stored_time
from django_actors.db.postgresql import AT_THE_TABLES
from django_actors.db.statements import Columns, Preparable, Rows, Statement
from django_actors.db.tables import INSTANCE, MESSAGE
from django_actors.identifiers import Address
from django_actors.mailbox.store.rows import ONE_ACTOR

#: The unique index on the type and id of an instance.
INSTANCE_KEY = "actors_instance_key"
_MESSAGES_OF_INSTANCE = "m.actor_type = i.actor_type AND m.actor_id = i.actor_id"
_FIRST_PENDING_MESSAGE = (
    f"FROM {MESSAGE} m WHERE {_MESSAGES_OF_INSTANCE} AND m.position >= 0 "
    "ORDER BY m.position, m.id LIMIT 1"
)
# Finished messages have a NULL position, which sorts first. On MySQL a correlated subquery cannot
# seek past those rows, so it reads the index from the other end.
_LAST_MESSAGE = (
    f"FROM {MESSAGE} m FORCE INDEX (actors_message_mailbox) WHERE {_MESSAGES_OF_INSTANCE} "
    "ORDER BY m.actor_type DESC, m.actor_id DESC, m.position DESC LIMIT 1"
)


class Page(NamedTuple):
    """The columns by which to sort an actor's rows, and the most rows to read."""

    order: str
    limit: int


class Dialect:
    """The standard forms, which SQLite uses. SQLite has one writer, and so needs no wait lock."""

    #: The message table, for a query on the index of *ready* messages, which can run now. In those
    #: the column `ready` holds a *rank*: a number that is lower for a higher priority.
    READY_MESSAGES = MESSAGE
    #: True if someone holds the wait lock of the instance `i`.
    HAS_WAITERS = "0"
    #: The operation and `isolated_by` of one pending message of the instance `i`, with a space
    #: between them, or NULL. The ORDER BY keeps the planner on the index, even if its statistics
    #: make a scan of the table look cheaper.
    A_PENDING_MESSAGE = (
        f"(SELECT m.operation || ' ' || COALESCE(m.isolated_by, '') {_FIRST_PENDING_MESSAGE})"
    )
    #: True if the instance `i` has a pending message.
    HAS_PENDING = f"(SELECT m.id {_FIRST_PENDING_MESSAGE}) IS NOT NULL"
    #: Stands in for the instance `i`, which may not exist. Takes the actor's type and id.
    GIVEN_ACTOR = "(SELECT %s AS actor_type, %s AS actor_id) i"

    def ready_after(self, rank: int, actor_type: str, actor_id: str) -> Statement:
        """Return a condition for the ready messages that follow these values in their index."""
        later = "ready IS NOT NULL AND (ready, actor_type, actor_id) > (%s, %s, %s)"
        return later, [rank, actor_type, actor_id]

    def groups(self, addresses: Sequence[Address]) -> list[list[Address]]:
        """Split the actors into groups that `select_for` can read in one statement each."""
        by_type = defaultdict(list)
        for address in addresses:
            by_type[address.actor_type].append(address)
        return list(by_type.values())

    def select_for(
        self,
        group: Sequence[Address],
        columns: str,
        source: str,
        rest: str,
        page: Page | None = None,
    ) -> Statement:
        """Build a SELECT of `actor_type`, `actor_id` and `columns`, for the rows of some actors.

        `rest` follows the condition on the actor. With `page`, the result is sorted within each
        actor and cut short. Only the last actor in the result can then have lost some of its rows.
        """
        # MariaDB sorts all the rows if ORDER BY names a text column that WHERE has fixed.
        if len(group) == 1:
            return Preparable(_select(columns, source, ONE_ACTOR, rest, page)), group[0]
        among, params = _among(group)
        by_actor = page and page._replace(order=f"actor_id, {page.order}")
        return _select(columns, source, among, rest, by_actor), params

    def one_actor_if(self, condition: str) -> str:
        """Return a WHERE clause that locks an actor's row only if the row meets `condition`."""
        return f"{ONE_ACTOR} AND {condition}"

    def wait_lock(
        self, db: Database, address: Address, seconds: float, first: Statement
    ) -> AbstractContextManager[list[Rows]]:
        """Take the actor's wait lock, and then run the statement `first`.

        The block receives that statement's rows. Raises `Busy` if `seconds` pass first.
        """
        return nullcontext(db.execute_together(first))

    def create_instances(
        self, db: Database, addresses: Sequence[Address], now: datetime
    ) -> dict[Address, int]:
        """Insert an empty row for each actor, which also locks the row. Return the new ids.

        An actor that exists, or that another transaction is inserting, is left out without waiting.
        """
        stamp = stored_time(now)
        ids = {a: db.insert(INSTANCE, _new_instance(a, stamp), unique=True) for a in addresses}
        return {address: id_ for address, id_ in ids.items() if id_ is not None}


def _select(columns: str, source: str, where: str, rest: str, page: Page | None) -> str:
    sql = f"SELECT actor_type, actor_id, {columns} FROM {source} WHERE {where} {rest}".strip()
    return f"{sql} ORDER BY {page.order} LIMIT {page.limit:d}" if page else sql


def _among(group: Sequence[Address]) -> Statement:
    """Return the condition for the rows of some actors of one type."""
    sql = f"actor_type = %s AND actor_id IN ({', '.join(['%s'] * len(group))})"
    return sql, [group[0].actor_type, *(address.actor_id for address in group)]


def _new_instance(address: Address, now: str) -> Columns:
    """Return the columns of an actor's empty row. `now` is a stored time."""
    return {**address._asdict(), "remembered_keys": "[]", "created_at": now, "updated_at": now}


class PostgreSQLDialect(Dialect):
    """The wait lock is an advisory lock, which is held until the transaction ends.

    So the next waiter wakes just when the actor's row becomes free. `AT_THE_TABLES` is always true;
    on Citus it sends a statement to the node that has the tables, and so to that node's locks.
    """

    #: The most advisory locks that one transaction takes to create actors. The whole server shares
    #: one table of locks, which a bulk import must not fill. Past this number an INSERT takes no
    #: advisory lock, and so may have to wait for a transaction that creates the same actor.
    MAX_CREATION_LOCKS = 500
    # This key differs from that of the lock for creating the actor, which the wait lock's holder
    # may need too.
    _WAIT_LOCK_KEY = "hashtextextended(i.actor_id, ~hashtext(i.actor_type))"
    _TIMEOUT_SETTINGS = "lock_timeout", "statement_timeout"
    _LONGEST_TIMEOUT_MS = 2**31 - 1

    # The test releases its lock at once, so nothing stays behind in the transaction or a pooler.
    HAS_WAITERS = (
        f"CASE WHEN pg_try_advisory_lock_shared({_WAIT_LOCK_KEY}) "
        f"THEN NOT pg_advisory_unlock_shared({_WAIT_LOCK_KEY}) ELSE true END"
    )
    GIVEN_ACTOR = f"(SELECT %s::text AS actor_type, %s::text AS actor_id) i WHERE {AT_THE_TABLES}"

    def groups(self, addresses: Sequence[Address]) -> list[list[Address]]:
        return [list(addresses)]

    def select_for(
        self,
        group: Sequence[Address],
        columns: str,
        source: str,
        rest: str,
        page: Page | None = None,
    ) -> Statement:
        if len(group) == 1:
            return super().select_for(group, columns, source, rest, page)
        # A LATERAL subquery is run for one actor after another, whatever the table's statistics
        # say. Its LIMIT, or its FOR UPDATE, keeps the planner from turning it into a join.
        one = "actor_type = given ->> 0 AND actor_id = given ->> 1"
        each = _select(columns, source, one, rest, page)
        limit = f"LIMIT {page.limit:d}" if page else ""
        sql = f"SELECT found.* FROM jsonb_array_elements(%s) given, LATERAL ({each}) found {limit}"
        return Preparable(sql.strip()), [dumps(group)]

    @contextmanager
    def wait_lock(
        self, db: Database, address: Address, seconds: float, first: Statement
    ) -> Iterator[list[Rows]]:
        # The wait has its own time-out, so the transaction's time-outs are saved and restored.
        save = ", ".join(
            f"set_config('django_actors.{name}', current_setting('{name}'), true)"
            for name in self._TIMEOUT_SETTINGS
        )
        restore = ", ".join(
            f"set_config('{name}', current_setting('django_actors.{name}'), true)"
            for name in self._TIMEOUT_SETTINGS
        )
        milliseconds = min(max(1, math.ceil(seconds * 1000)), self._LONGEST_TIMEOUT_MS)
        limit = (
            f"set_config('lock_timeout', '{milliseconds:d}', true), "
            "set_config('statement_timeout', '0', true)"
        )
        # Each step is done twice, since on Citus the data node and the coordinator both time out.
        waiting: list[Statement] = [
            (f"SELECT {save}", ()),
            (f"SELECT {save}, {limit} WHERE {AT_THE_TABLES}", ()),
            (f"SELECT {limit}", ()),
            (
                f"SELECT pg_advisory_xact_lock({self._WAIT_LOCK_KEY}) FROM {self.GIVEN_ACTOR}",
                address,
            ),
            (f"SELECT {restore} WHERE {AT_THE_TABLES}", ()),
            (f"SELECT {restore}", ()),
        ]
        try:
            results = db.execute_together(*waiting, first)[len(waiting) :]
        except Error as error:
            if db.is_lock_failure(error):
                raise Busy(f"{address} stayed locked by other work.") from error
            raise
        yield results

    def create_instances(
        self, db: Database, addresses: Sequence[Address], now: datetime
    ) -> dict[Address, int]:
        # An INSERT waits, with no time-out, for another transaction's uncommitted INSERT or UPDATE
        # of the same actor. The advisory lock rules out the INSERT, and the lookup the UPDATE.
        # A setting of the transaction counts the advisory locks that it has taken.
        # The CTE is for Citus, which mishandles an INSERT ... SELECT that reads one of these
        # tables. `docs/architecture.md` lists such forms.
        locks = "coalesce(nullif(current_setting('django_actors.created', true), ''), '0')::int"
        sql = f"""
            WITH absent AS MATERIALIZED (
                SELECT t, i FROM jsonb_array_elements(%s) given,
                    LATERAL (SELECT given ->> 0, given ->> 1) AS a(t, i)
                WHERE CASE
                    WHEN (SELECT id FROM {INSTANCE} WHERE actor_type = t AND actor_id = i) > 0
                    THEN false
                    WHEN {locks} >= {self.MAX_CREATION_LOCKS} THEN true
                    ELSE pg_try_advisory_xact_lock(hashtextextended(i, hashtext(t)))
                END
            )
            INSERT INTO {INSTANCE} (actor_type, actor_id, remembered_keys, created_at, updated_at)
            SELECT t, i, '[]', %s::timestamp, %s::timestamp FROM absent
            ON CONFLICT DO NOTHING
            RETURNING actor_type, actor_id, id,
                set_config('django_actors.created', ({locks} + 1)::text, true)
            """
        rows = db.rows(Preparable(sql), [dumps(addresses), stored_time(now), stored_time(now)])
        return {Address(actor_type, actor_id): id_ for actor_type, actor_id, id_, _ in rows}


def _mysql_lock_name(actor_type: str = "%s", actor_id: str = "%s") -> str:
    """Return SQL for the name of an actor's wait lock, given SQL for the actor's type and id.

    The whole server shares the names, and limits their length. So a name is a hash that includes
    the database.
    """
    parts = ", ".join(f"HEX({part})" for part in ("DATABASE()", actor_type, actor_id))
    return f"SHA2(CONCAT_WS(' ', {parts}), 256)"


class MySQLDialect(Dialect):
    """MySQL and MariaDB. The wait lock is a `GET_LOCK`, which belongs to the session.

    Django has no hook for the rollback of a caller's transaction, so the lock cannot be held until
    the transaction ends. It is released at the end of the block, which also means that two waiters
    cannot deadlock.
    """

    _LONGEST_WAIT_SECONDS = 86_400

    READY_MESSAGES = f"{MESSAGE} FORCE INDEX (actors_message_ready)"
    HAS_WAITERS = f"IS_USED_LOCK({_mysql_lock_name('i.actor_type', 'i.actor_id')}) IS NOT NULL"
    A_PENDING_MESSAGE = (
        "(SELECT IF(m.position IS NULL, NULL, "
        f"CONCAT(m.operation, ' ', COALESCE(m.isolated_by, ''))) {_LAST_MESSAGE})"
    )
    HAS_PENDING = f"(SELECT m.position {_LAST_MESSAGE}) IS NOT NULL"

    def ready_after(self, rank: int, actor_type: str, actor_id: str) -> Statement:
        later_actor = "actor_type > %s OR (actor_type = %s AND actor_id > %s)"
        later = f"ready > %s OR (ready = %s AND ({later_actor}))"
        return later, [rank, rank, actor_type, actor_type, actor_id]

    def one_actor_if(self, condition: str) -> str:
        # The condition is tested in a subquery, which takes no lock. A lock that was taken by
        # mistake could not be undone, since InnoDB keeps row locks when a savepoint rolls back.
        return f"id = (SELECT id FROM {INSTANCE} i WHERE {ONE_ACTOR} AND {condition})"

    @contextmanager
    def wait_lock(
        self, db: Database, address: Address, seconds: float, first: Statement
    ) -> Iterator[list[Rows]]:
        name, limit = _mysql_lock_name(), min(seconds, self._LONGEST_WAIT_SECONDS)
        try:
            [(is_taken,)] = db.rows(f"SELECT GET_LOCK({name}, %s)", [*address, limit])
            if not is_taken:
                raise Busy(f"{address} stayed locked by other work.")
            yield db.execute_together(first)
        finally:
            db.aborts.clean_up(f"DO RELEASE_LOCK({name})", address)

    def create_instances(
        self, db: Database, addresses: Sequence[Address], now: datetime
    ) -> dict[Address, int]:
        existing = self._ids(db, addresses)
        absent = [address for address in addresses if address not in existing]
        if not absent:
            return {}
        # An INSERT waits for another transaction's uncommitted INSERT of the same actor. The named
        # lock keeps such a row from appearing between the check for one and this INSERT.
        database = db.connection.settings_dict["NAME"]
        names = [hashlib.sha256(repr((database, *a)).encode()).hexdigest() for a in absent]
        try:
            [taken] = db.rows(f"SELECT {', '.join(['GET_LOCK(%s, 0)'] * len(names))}", names)
            # The INSERT can still meet a gap lock, near a deleted row that InnoDB has not purged.
            with _shortest_lock_timeout(db):
                return self._insert_absent(db, list(compress(absent, taken)), stored_time(now))
        finally:
            db.aborts.clean_up(f"DO {', '.join(['RELEASE_LOCK(%s)'] * len(names))}", names)

    def _insert_absent(
        self, db: Database, addresses: Sequence[Address], now: str
    ) -> dict[Address, int]:
        """Insert the actors' rows, apart from those that another transaction is in the way of."""
        if not addresses:
            return {}
        try:
            # NOWAIT finds another transaction's uncommitted row without waiting.
            if created := self._ids(db, addresses, "FOR UPDATE NOWAIT"):
                # The SELECT has locked the row, which a caller must not hold while it queues for
                # the wait lock. `Busy` rolls back.
                raise Busy(f"{min(created)} has just been created by other work.")
            db.insert_many(INSTANCE, [_new_instance(address, now) for address in addresses])
        except Error as error:
            is_in_the_way = db.is_lock_failure(error) or isinstance(error, IntegrityError)
            if not is_in_the_way or db.has_undone_transaction(error):
                raise
            # The error does not say which actor caused it, so each half is tried by itself.
            middle = len(addresses) // 2
            halves = (addresses[:middle], addresses[middle:]) if middle else ()
            return dict(ChainMap(*(self._insert_absent(db, half, now) for half in halves)))
        return self._ids(db, addresses)

    def _ids(
        self, db: Database, addresses: Sequence[Address], lock: str = ""
    ) -> dict[Address, int]:
        """Return the ids of the actors' rows. `lock` is the SELECT's locking clause."""
        source = db.by_index(INSTANCE, INSTANCE_KEY)
        selects = (self.select_for(group, "id", source, lock) for group in self.groups(addresses))
        rows = chain(*db.execute_together(*selects))
        return {Address(actor_type, actor_id): id_ for actor_type, actor_id, id_ in rows}


@contextmanager
def _shortest_lock_timeout(db: Database) -> Iterator[None]:
    """Make MySQL wait for row locks as briefly as the server allows, inside the block."""
    seconds = 0 if db.connection.mysql_is_mariadb else 1
    db.execute(
        "SET @django_actors_wait = @@innodb_lock_wait_timeout, "
        f"innodb_lock_wait_timeout = {seconds}"
    )
    try:
        yield
    finally:
        db.aborts.clean_up("SET innodb_lock_wait_timeout = @django_actors_wait")


_DIALECTS = {"sqlite": Dialect(), "postgresql": PostgreSQLDialect(), "mysql": MySQLDialect()}


def dialect(db: Database) -> Dialect:
    return _DIALECTS[db.connection.vendor]
