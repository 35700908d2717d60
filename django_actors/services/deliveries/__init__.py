"""Deliveries. To follow one, read `claim`, and then `send`."""
