"""The shop's pages. They read snapshots, and change a show only through `AsBuyer`."""

from typing import Any, cast

from django.contrib.auth.decorators import login_required
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.utils import timezone
from django.views.decorators.cache import never_cache

from django_actors import SYSTEM
from django_actors.exceptions import InvalidPayload
from django_actors.http import OperationView
from django_actors.models import Instance
from payments.provider import DECLINED_CARD, GOOD_CARD
from shop.actors import Show
from shop.models import Order
from shop.seats import seen_by

SHOWS_LISTED = 20
ORDERS_LISTED = 20


class AsBuyer(OperationView):
    """The server says who the buyer is, whatever the body claims."""

    require_key = True

    def get_actor_id(self) -> str:
        # Else any id that a buyer made up would get a mailbox.
        return _on_sale(self.kwargs["actor_id"]).actor_id

    def get_arguments(self) -> dict[str, Any]:
        return {**super().get_arguments(), "buyer": self.request.user.pk}


@login_required
def shows(request: HttpRequest) -> HttpResponse:
    newest = Instance.objects.filter(actor_type=Show.actor_type).order_by("-pk")[:SHOWS_LISTED]
    found = map(_snapshot, newest.values_list("actor_id", flat=True))
    return render(request, "shop/shows.html", {"shows": [show for show in found if show.seats]})


@login_required
def show(request: HttpRequest, actor_id: str) -> HttpResponse:
    context = {"show": _on_sale(actor_id), "good_card": GOOD_CARD, "declined_card": DECLINED_CARD}
    return render(request, "shop/show.html", context)


@never_cache
@login_required
def seats(request: HttpRequest, actor_id: str) -> HttpResponse:
    """The page polls this. Unlike the query `seat_map`, a snapshot never joins the mailbox."""
    buyer, now = cast("int", request.user.pk), timezone.now()
    seats = []
    for name, booking in _on_sale(actor_id).seats.items():
        seen = seen_by(buyer, booking)
        # Seconds and not a time, since the buyer's clock may be wrong.
        left = (seen.held_until - now).total_seconds() if seen.held_until else None
        seats.append({"name": name, "status": seen.status, "seconds_left": left})
    orders = Order.objects.filter(show=actor_id, buyer=buyer).order_by("-pk")[:ORDERS_LISTED]
    return JsonResponse({"seats": seats, "orders": [*orders.values("id", "seat", "status")]})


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
