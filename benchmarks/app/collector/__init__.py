"""An app with one actor type, which only the workers of one part load."""
