"""Clocks, durations, rates, reminder schedules and backoff.

Nothing here imports the database layer. To read the database's time, `clock.py` calls the
`Database` that its caller passes in.
"""
