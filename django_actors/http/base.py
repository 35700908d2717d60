"""The base classes of the library's views.

`BaseView` requires a login, and turns exceptions into JSON error responses (`problems.py`). All
three public views extend it. `ActorView` adds what `OperationView` and `WatchView` share: each
serves one operation of an actor class, on the actor that the URL names.

The *authorization hook* is the project's function that decides who may do what. The views pass it
an *authorization context*, which by default is the request's user.
"""

from collections.abc import Callable
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import connections, transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponseBase
from django.views import View
from django.views.decorators.cache import never_cache

from django_actors.actors.handles import OperationHandle, Target
from django_actors.actors.reference import ActorReference
from django_actors.exceptions import InvalidPayload, SecretUnavailable, Unauthorized
from django_actors.http.problems import problem, problem_for, refused
from django_actors.identifiers import Id
from django_actors.logs import logger
from django_actors.registry import actor_types


class BaseView(View):
    """A view for scripts: it refuses anonymous requests, and answers errors in JSON."""

    #: Let a request with no logged-in user reach the authorization hook.
    allow_anonymous = False

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        # `dispatch` checks the login. LoginRequiredMiddleware would redirect a script to a form.
        view = login_not_required(never_cache(super().as_view(**initkwargs)))
        # ATOMIC_REQUESTS is turned off, because a result must be committed before it is sent, and
        # the message behind a 202 must not be rolled back with the request.
        for alias in connections:
            view = transaction.non_atomic_requests(alias)(view)
        return view

    def get_authorization_context(self) -> Any:
        """Return what the authorization hook gets as `context`. By default, `request.user`."""
        return self._user()

    def get_key_owner(self) -> Model | Id | None:
        """Return the owner of the request's idempotency key. Nobody else can resend or look it up.

        By default the owner is the logged-in user, or else the authorization context if that is a
        model instance or an id. All other callers count as one anonymous owner. Return None to
        share keys between users.
        """
        user: Any = getattr(self.request, "user", None)
        if getattr(user, "is_authenticated", False) and hasattr(user, "pk"):
            # A user that was made from a token need not be a model instance.
            return user if isinstance(user, Model) else f"user {user.pk}"
        context = self.get_authorization_context()
        return context if isinstance(context, Model | Id) else "anonymous"

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        try:
            # A request with the wrong method gets its 405 whether or not it is logged in.
            is_method_allowed = request.method in self._method_names()
            if is_method_allowed and not self.allow_anonymous and not self._is_logged_in():
                return self._refused_response()
            return super().dispatch(request, *args, **kwargs)
        except SecretUnavailable as error:
            logger.error("%s", error)
            detail = "The server lacks an encryption key. Send the same request again later."
            return problem(503, "secret_unavailable", detail)
        except ImproperlyConfigured:
            raise
        except PermissionDenied as error:
            if isinstance(error, Unauthorized):
                # The error's text names a setting, so it goes to the log and not to the client.
                logger.warning("%s", error)
            return self._refused_response()
        except Exception as error:
            return self._error_response(error)

    def http_method_not_allowed(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        methods = ", ".join(self._method_names())
        response = problem(405, "bad_method", f"The methods allowed here are {methods}.")
        response["Allow"] = methods
        return response

    def _method_names(self) -> list[str]:
        return [name.upper() for name in self.http_method_names if hasattr(self, name)]

    def _error_response(self, error: Exception) -> HttpResponseBase:
        """Return the response for an exception that the view raised."""
        return problem_for(self.request, error)

    def _refused_response(self) -> HttpResponseBase:
        """Return the response for a request that is not logged in, or not authorized."""
        return refused()

    def _is_logged_in(self) -> bool:
        return bool(getattr(self._user(), "is_authenticated", False))

    def _user(self) -> Any:
        if not hasattr(self.request, "user"):
            raise ImproperlyConfigured(
                f"{type(self).__name__} needs request.user. Add django.contrib.auth to "
                "INSTALLED_APPS and its AuthenticationMiddleware to MIDDLEWARE; or set "
                "allow_anonymous=True and override get_authorization_context()."
            )
        return self.request.user


class ActorView(BaseView):
    """A view that serves one operation, on the actor that `get_actor_id` names."""

    #: The operation to serve, such as `Cart.add`, or `Cart.add.using(timeout=2)`.
    operation: OperationHandle[..., Any] = None  # type: ignore[assignment]

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        if reason := cls._why_unusable(initkwargs.get("operation", cls.operation)):
            raise ImproperlyConfigured(f"{cls.__name__}: {reason}")
        return super().as_view(**initkwargs)

    @classmethod
    def _why_unusable(cls, handle: Any) -> str | None:
        """Return why `handle` cannot be this view's `operation`, or None if it can."""
        if not isinstance(handle, OperationHandle) or (target := Target.of(handle)).actor:
            return f"operation is {handle!r}, expected an operation of a class, such as Cart.add."
        if target.operation.internal:
            return f"{handle!r} is internal, so no request may reach it."
        if target.idempotency_key is not None or target.run_after is not None:
            return "operation takes neither idempotency_key nor run_after in using()."
        return None

    def get_actor_id(self) -> Id:
        """Return the actor's id. By default, what the route captured as `actor_id`."""
        if "actor_id" not in self.kwargs:
            raise ImproperlyConfigured(
                f"{type(self).__name__} for {self.operation!r} needs <actor_id> in its route, "
                "or a get_actor_id() of its own."
            )
        actor_id: Id = self.kwargs["actor_id"]
        return actor_id

    def get_arguments(self) -> dict[str, Any]:
        """Return the operation's arguments, by name."""
        raise NotImplementedError

    def _bind_to_actor(self, handle: OperationHandle[..., Any], context: Any) -> Target:
        """Return the handle's operation bound to the request's actor and authorization context."""
        target = Target.of(handle)
        actor_type = actor_types[target.operation.actor_type]
        return target._replace(actor=ActorReference(actor_type, self.get_actor_id(), context))

    def _checked_arguments(self) -> dict[str, Any]:
        """Return `get_arguments()`, and raise `InvalidPayload` for a name the operation lacks."""
        arguments = self.get_arguments()
        for name in arguments:
            # Encoding the arguments would refuse the name too, but for a name such as "timeout" its
            # error gives advice that is meant for Python callers.
            if name not in Target.of(self.operation).operation.names:
                raise InvalidPayload(f"{self.operation!r}: unexpected argument {name[:100]!r}.")
        return arguments
