"""Messages. To follow one, read `call` or `enqueue`, and then `run` and `perform`."""
