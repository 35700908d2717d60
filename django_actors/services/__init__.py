"""One file a use case. Services own transactions, and leave authorization to the layer above.

To follow a message, read `call` or `enqueue`, then `runner` and `turn`.
"""
