"""Views that call an operation over HTTP, look up its outcome later, and stream a live query.

messages.py       `OperationView` and `LookupView`
watch.py          `WatchView`, and its stream of server-sent events
base.py           what the three views share: requiring a login, and answering errors
parsing.py        reading the arguments and the headers of a request
problems.py       the error responses
logins.py         checking that the user of an open stream is still logged in
cookie_logins.py  recording logouts for that check, when sessions are signed cookies
"""

from django_actors.http.messages import LookupView, OperationView
from django_actors.http.watch import WatchView

__all__ = ["LookupView", "OperationView", "WatchView"]
