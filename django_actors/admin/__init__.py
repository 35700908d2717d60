"""The library's admin pages. Django imports this package only if the admin is installed.

The pages edit nothing. They show rows, and offer actions such as retry and cancel.

    overview                          the counts of waiting and dead work, and the workers
    messages, deliveries, instances   each model's list, and the page of one row
    pages, work                       the base classes of those pages
    changelist, advice                the filters and the search of a list
    actions, confirmation, history    what an operator can change, and the log of the changes
    access                            the permissions, the database and the tenant of a request
    display, related                  values and tables as HTML
"""

from django.contrib import admin

from django_actors.admin import history
from django_actors.admin.deliveries import DeliveryAdmin
from django_actors.admin.instances import InstanceAdmin
from django_actors.admin.messages import MessageAdmin
from django_actors.admin.overview import Overview, OverviewAdmin
from django_actors.models import Delivery, Instance, Message

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Add the library's pages to an admin site. The default site has them already."""
    pages = {
        Overview: OverviewAdmin,
        Message: MessageAdmin,
        Instance: InstanceAdmin,
        Delivery: DeliveryAdmin,
    }
    for model, page in pages.items():
        if not site.is_registered(model):
            site.register(model, page)


register(admin.site)
history.filter_recent_actions()
