"""What operators ask of a database: its counts, its settings and its health."""
