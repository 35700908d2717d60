"""Use cases. Each is handed its database, owns its transactions, and leaves authorization above."""
