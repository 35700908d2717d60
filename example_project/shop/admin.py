from django.contrib import admin
from django.http import HttpRequest

from shop.models import Order


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Read-only, since an edit here would go behind the show's back."""

    list_display = ["id", "show", "seat", "buyer", "amount", "status", "created_at"]
    list_filter = ["status", "show"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Order | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Order | None = None) -> bool:
        return False
