from django.contrib import admin
from django.http import HttpRequest

from shop import tickets
from shop.models import Order


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Read-only, since an edit here would go behind the show's back."""

    list_display = ["id", "show", "seat", "buyer", "amount", "status", "ticket", "created_at"]
    list_filter = ["status", "show"]

    def ticket(self, order: Order) -> str | None:
        return tickets.number_of(order) if order.status == Order.Status.PAID else None

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Order | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Order | None = None) -> bool:
        return False
