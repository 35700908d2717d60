"""The shop's pages. They follow a show through `Seats`, and change it only through `AsBuyer`."""

from typing import Any

from django.contrib.auth.decorators import login_required
from django.core.files.storage import storages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.cache import never_cache

from django_actors import SYSTEM
from django_actors.exceptions import InvalidPayload
from django_actors.http import OperationView, WatchView
from django_actors.models import Instance
from payments.provider import DECLINED_CARD, GOOD_CARD
from shop import tickets
from shop.actors import Show
from shop.models import Order

SHOWS_LISTED = 20


class AsBuyer(OperationView):
    """The server says who the buyer is, whatever the body claims."""

    require_key = True

    def get_actor_id(self) -> str:
        # Else any id that a buyer made up would get a mailbox.
        return _on_sale(self.kwargs["actor_id"]).actor_id

    def get_arguments(self) -> dict[str, Any]:
        return {**super().get_arguments(), "buyer": self.request.user.pk}

    def get_idempotency_key(self) -> str | None:
        # All buyers share a show's keys. Else one could take another's key, or learn of it.
        key = super().get_idempotency_key()
        return None if key is None else f"{self.request.user.pk}:{key}"


class Seats(WatchView):
    operation = Show.overview
    # Each new stream starts with an event, so follow.js can tell a quiet show from a dead line.
    max_age = 10

    def get_arguments(self) -> dict[str, Any]:
        return {"buyer": self.request.user.pk}


@login_required
def shows(request: HttpRequest) -> HttpResponse:
    newest = Instance.objects.filter(actor_type=Show.actor_type).order_by("-pk")[:SHOWS_LISTED]
    found = map(_snapshot, newest.values_list("actor_id", flat=True))
    return render(request, "shop/shows.html", {"shows": [show for show in found if show.seats]})


@login_required
def show(request: HttpRequest, actor_id: str) -> HttpResponse:
    context = {"show": _on_sale(actor_id), "good_card": GOOD_CARD, "declined_card": DECLINED_CARD}
    return render(request, "shop/show.html", context)


@login_required
@never_cache
def ticket(request: HttpRequest, order_id: int) -> HttpResponse:
    """Give a ticket to its buyer. Anyone else gets the same answer as for no such order."""
    order = get_object_or_404(Order, pk=order_id, buyer=request.user.pk, status=Order.Status.PAID)
    try:
        with storages["tickets"].open(tickets.file_name(order)) as file:
            return HttpResponse(file.read(), content_type="image/svg+xml")
    except FileNotFoundError:
        # The receipt's link can arrive first. A browser asks again by itself.
        text = "Your ticket is not ready yet. It will appear here."
        return HttpResponse(text, "text/plain", status=404, headers={"Refresh": "2"})


def _snapshot(actor_id: str) -> Show:
    # The whole state names every buyer, so the policy gives it to none. Views show only a part.
    return Show.ref(actor_id, authorization_context=SYSTEM).snapshot()


def _on_sale(actor_id: str) -> Show:
    try:
        show = _snapshot(actor_id)
    except InvalidPayload:
        raise Http404 from None
    if not show.seats:
        raise Http404
    return show
