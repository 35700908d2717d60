from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path

from shop import views
from shop.actors import Show

urlpatterns = [
    path("", views.shows, name="shows"),
    path("shows/<actor_id>/", views.show, name="show"),
    path("shows/<actor_id>/seats", views.Seats.as_view()),
    path("shows/<actor_id>/hold", views.AsBuyer.as_view(operation=Show.hold)),
    path("shows/<actor_id>/checkout", views.AsBuyer.as_view(operation=Show.checkout)),
    path("orders/<int:order_id>/ticket.svg", views.ticket, name="ticket"),
    path("actors/", include("django_actors.urls")),
    path("login/", LoginView.as_view(template_name="shop/login.html"), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("admin/", admin.site.urls),
]
