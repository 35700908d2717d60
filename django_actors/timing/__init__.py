"""Clocks, durations, schedules and backoff. Nothing here touches a database."""
