from django.urls import path

from django_actors.http import WatchView
from tests.live.actors import Board


class Mine(WatchView):
    operation = Board.read

    def get_arguments(self):
        return {"prefix": f"{self.request.user}: "}


def view(**options):
    return WatchView.as_view(**{"operation": Board.read, "allow_anonymous": True, **options})


urlpatterns = [
    path("json/<actor_id>", view()),
    path("typed/<actor_id>", view(operation=Board.counted)),
    path("html/<actor_id>", view(template_name="board.html")),
    path("brief/<actor_id>", view(max_age=0.5, keep_alive=0.1)),
    path("mine/<actor_id>", Mine.as_view()),
]
