"""Ask the project's hooks who may send, read, destroy and administer.

A *hook* is a function that a setting names, such as `DJANGO_ACTORS["AUTHORIZE_MESSAGE"]`. It takes
an `AuthorizationRequest`, and only True allows. A hook that is not set refuses. The request's
*context* is whatever the caller passed as `authorization_context`, usually a user.

`allow_all`, `by_actor` and `shell_or_staff` are ready-made hooks. The functions after them are how
the library asks a hook.
"""

import enum
from dataclasses import dataclass, field
from typing import Any

from django_actors.conf import settings
from django_actors.exceptions import Unauthorized
from django_actors.registry import actor_types

__all__ = ["SHELL", "SYSTEM", "AuthorizationRequest", "allow_all", "by_actor", "shell_or_staff"]


class _Context(enum.Enum):
    """The authorization contexts that have a special meaning."""

    SYSTEM = enum.auto()
    SHELL = enum.auto()
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return self.name


#: The context for the project's own trusted code. It is allowed everything, and no hook is asked.
SYSTEM = _Context.SYSTEM

#: The context that the administration hook gets from a management command.
SHELL = _Context.SHELL

#: The default of an `authorization_context` parameter, which means "use the reference's context".
#: `None` cannot be the default, because a caller may pass None as a context.
UNSET: Any = _Context.UNSET


@dataclass(frozen=True, slots=True)
class AuthorizationRequest:
    """What a hook is asked to allow. `arguments` are in their stored JSON form, secrets masked."""

    action: str
    actor_type: str = ""
    actor_id: str = ""
    operation: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    context: Any = None
    #: The alias of the database that the request is about.
    database: str = ""


def allow_all(request: AuthorizationRequest) -> bool:
    """Allow every caller."""
    return True


def by_actor(request: AuthorizationRequest) -> bool:
    """Ask the actor's class method `actor_authorize`, and refuse for a class that has none."""
    kind = actor_types.get(request.actor_type)
    return kind is not None and kind.cls.actor_authorize(request) is True


def shell_or_staff(request: AuthorizationRequest) -> bool:
    """Allow commands, and active staff who hold the model permission that the action names."""
    user = request.context
    return user is SHELL or bool(
        getattr(user, "is_active", False)
        and getattr(user, "is_staff", False)
        and user.has_perm(f"django_actors.{request.action}")
    )


def hook_for(is_query: bool) -> str:
    """Return the name of the setting whose hook guards a query, or an operation."""
    return "AUTHORIZE_QUERY" if is_query else "AUTHORIZE_MESSAGE"


def allows(setting: str, request: AuthorizationRequest) -> bool:
    """Whether the hook in this setting allows the request."""
    if request.context is SYSTEM:
        return True
    hook = getattr(settings, setting)
    return hook is not None and hook(request) is True


def authorize(setting: str, request: AuthorizationRequest) -> None:
    """Raise `Unauthorized`, with advice, unless the hook in this setting allows the request."""
    if allows(setting, request):
        return
    subject = ".".join(filter(None, [request.actor_type, request.operation])) or request.action
    if getattr(settings, setting) is None:
        raise Unauthorized(
            f'{subject} was refused because DJANGO_ACTORS["{setting}"] is not set. Point it at a '
            "function that returns True for allowed callers (for a first try: "
            '"django_actors.authorization.allow_all").'
        )
    asked = f'DJANGO_ACTORS["{setting}"]'
    if getattr(settings, setting) is by_actor:
        asked = f"{request.actor_type}.actor_authorize(), which {asked} asks, is missing or"
    note = " (no authorization_context was given)" if request.context is None else ""
    raise Unauthorized(
        f"{subject} was refused: {asked} did not return True for the action "
        f"{request.action!r}{note}."
    )


def may_administer(action: str, context: Any, database: str, **subject: Any) -> bool:
    """Whether the administration hook allows the action. `subject` are further request fields."""
    request = AuthorizationRequest(action, context=context, database=database, **subject)
    return allows("AUTHORIZE_ADMINISTRATION", request)


def authorize_administration(action: str, context: Any, database: str, **subject: Any) -> None:
    """Like `may_administer`, but raise `Unauthorized` if the action is refused."""
    request = AuthorizationRequest(action, context=context, database=database, **subject)
    authorize("AUTHORIZE_ADMINISTRATION", request)
