"""The jobs that operators run, and that keep the tables in order.

The management commands, the admin and the worker's maintenance thread call these modules. Some
only read: the status figures, the search and the doctor's checks. The others change stored rows:
retrying dead work, pruning, expiring idle actors, migrating state, re-encrypting secrets, and
repairing times that a wrong clock stored. All of them are safe to run beside live traffic.
"""
