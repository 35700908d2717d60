"""Let async code wait for a change in the database, with no thread or connection for each waiter.

Two features are built on this package. A *live query* is a `@query(live=True)` whose result is sent
again whenever it changes, by `watch()` or by a `WatchView`. And `await_()` waits for the outcome of
an enqueued message.

A live query works like this:

1. An actor has a *version*: a value, read from its `Instance` row, that differs after each commit
   that changes its state (`mailbox/store/versions.py`).
2. The watcher reads the actor's state and version, and runs the query (`actors/watching.py`).
3. The watcher subscribes to the actor at the *hub*, of which a process has one for each database
   (`hub.py`). From then on it only awaits an asyncio event.
4. The hub's polling thread reads the versions of all subscribed actors in one statement, and wakes
   each subscription whose version has changed. A commit in the same process, or a notification from
   PostgreSQL, only makes the hub poll sooner.
5. The woken watcher reads the state, runs the query, and asks the authorization hook, in that
   order, so that it sends nothing that is newer than its permission. It sends the result only if
   that differs from the last one. One watcher's runs never overlap, so its results never go back in
   time, but it may skip a state that lasted only briefly.

Steps 2 and 5 are sync code. An `AsyncWaiter` (`waiter.py`) runs them on a few threads that the hub
shares between all waiters. `await_()` (`await_outcome.py`) subscribes at the same hub, to a
message, whose version is its status.
"""
