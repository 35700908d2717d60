import pytest


class Hooks:
    """Records what the hooks are asked. `policy` answers for all of them."""

    def __init__(self):
        self.asked = []
        self.policy = lambda request: True

    def named(self, name):
        def hook(request):
            subject = request.actor_type, request.actor_id, request.operation, request.arguments
            self.asked.append((name, request.action, *subject, request.context))
            return self.policy(request)

        return hook

    def refuse(self):
        self.policy = lambda request: False

    def take(self):
        asked, self.asked = self.asked, []
        return asked


@pytest.fixture
def hooks(db, actors_settings):
    hooks = Hooks()
    names = ["message", "query", "destroy"]
    actors_settings(**{f"AUTHORIZE_{name.upper()}": hooks.named(name) for name in names})
    return hooks
