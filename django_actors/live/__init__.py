"""Waiting for a change from async code, with no connection or thread for each one who waits."""
