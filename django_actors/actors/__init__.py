"""The public API for actors: what a project subclasses, and the references that it holds.

This package checks and authorizes what a project asks for. The package `mailbox` then stores and
runs the messages.

- `base`: the class `Actor`.
- `operations`: the decorators `@operation` and `@query`.
- `definition`: checks an actor's class body, and registers the class.
- `reference`: what `Cart.ref(7)` returns, and the blocks `atomic()` and `bulk()`.
- `handles`: what `Cart.ref(7).add` returns. A call or an enqueue begins here.
- `message_reference`: what `.enqueue()` returns, and `find_by()`.
- `lookup`: who may see or change a stored message.
- `watching`: `.peek()` and `.watch()`.

This file must import nothing. At start-up the library imports the module `actors` of every
installed app, and so it imports this package too, as if a project's actors were declared here.
"""
