"""Who may do what. The settings name these functions."""

from django.contrib.auth.models import User

from django_actors import AuthorizationRequest


def is_the_buyer(request: AuthorizationRequest) -> bool:
    """Let active users act and read in their own name only.

    All buyers share a show, so its id proves nothing: the owner is the `buyer` argument. A lookup
    is asked with the stored arguments, so nobody finds another's checkout. Whatever has no buyer,
    such as `snapshot()`, is refused.
    """
    user = request.context
    return isinstance(user, User) and user.is_active and request.arguments.get("buyer") == user.pk
