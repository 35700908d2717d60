"""Databases, processes and threads for tests. Only `plugin` needs pytest."""
