"""`test_chat.py` copies this into the chat how-to's project, and runs it there."""

from datetime import timedelta
from itertools import count
from unittest import mock

import pytest
import time_machine
from django.contrib.auth.models import User
from django.test import TestCase
from django.utils import timezone
from shop.actors import EXCHANGES_KEPT, MAX_ANSWER, MAX_QUESTION, Chat

from django_actors import SYSTEM
from django_actors.exceptions import Rejected, Unauthorized
from django_actors.models import Delivery, Message
from django_actors.testing import drain


class ChatTests(TestCase):
    def setUp(self):
        self.ada, self.bob = User.objects.create_user("ada"), User.objects.create_user("bob")
        self.chat = Chat.ref(self.ada.pk, authorization_context=self.ada)
        self.worker = Chat.ref(self.ada.pk, authorization_context=SYSTEM)
        self.clock = self.enterContext(time_machine.travel(timezone.now()))
        # An eighth of a second passes for each token.
        self.enterContext(mock.patch("shop.actors.monotonic", count(step=0.125).__next__))

    def model_says(self, tokens, error=None):
        async def stream(messages):
            for token in tokens:
                yield token
            if error:
                raise error

        self.clock.shift(timedelta(minutes=1))
        with mock.patch("shop.model.stream", stream):
            drain(raise_errors=not error)

    def last(self):
        exchange = self.chat.transcript()[-1]
        return exchange.status, exchange.answer

    def test_only_its_user_reads_asks_or_stops(self):
        url, asked = f"/chat/{self.ada.pk}", self.chat.ask("one")

        def statuses():
            return [
                self.client.get(f"{url}/transcript").status_code,
                self.client.post(f"{url}/stop", {"id": asked}, "application/json").status_code,
                self.client.post(f"{url}/ask", {"question": "q"}, "application/json").status_code,
            ]

        assert statuses() == [403] * 3
        self.client.force_login(self.bob)
        assert statuses() == [403] * 3
        self.client.force_login(self.ada)
        assert statuses() == [200] * 3

    def test_a_user_cannot_write_for_the_model(self):
        asked = self.chat.ask("one")
        with pytest.raises(Unauthorized):
            self.chat.progress(asked, 1, "forged")
        self.worker.progress(asked, 1, "real")
        assert self.last() == ("writing", "real")

    def test_a_stop_reaches_neither_another_chat_nor_the_next_answer(self):
        first = self.chat.ask("one")
        self.chat.stop(first)
        second = self.chat.ask("two")
        self.chat.stop(first)
        Chat.ref(self.bob.pk, authorization_context=self.bob).stop(second)
        self.model_says("ok")
        assert [exchange.status for exchange in self.chat.transcript()] == ["stopped", "done"]

    def test_a_retry_starts_afresh(self):
        self.chat.ask("one")
        self.model_says("abcd", ConnectionError())
        assert self.last() == ("writing", "abcd")
        self.model_says("", ConnectionError())
        assert self.last() == ("writing", "")
        self.model_says("xyz")
        assert self.last() == ("done", "xyz")

    def test_a_model_that_keeps_failing_frees_the_chat(self):
        self.chat.ask("one")
        for _ in range(3):
            self.model_says("", ConnectionError())
        assert self.last() == ("failed", "")
        self.chat.ask("two")

    def test_progress_from_an_older_attempt_or_after_the_end_is_ignored(self):
        asked = self.chat.ask("one")
        self.worker.progress(asked, 2, "new")
        self.worker.progress(asked, 1, "stale")
        self.chat.stop(asked)
        self.worker.progress(asked, 2, "new and late")
        assert self.last() == ("stopped", "new")

    def test_forty_tokens_in_five_seconds_cost_eleven_turns_of_progress(self):
        self.chat.ask("one")
        self.model_says("x" * 40)
        assert self.last() == ("done", "x" * 40)
        assert Message.objects.filter(operation="progress").count() == 11

    def test_the_largest_chat_fits_and_nothing_grows_past_it(self):
        with pytest.raises(Rejected):
            self.chat.ask("x" * (MAX_QUESTION + 1))
        for _ in range(EXCHANGES_KEPT + 1):
            self.chat.ask("😀" * MAX_QUESTION)
            self.model_says(["😀" * (MAX_ANSWER + 1)])
        assert self.last() == ("done", "😀" * MAX_ANSWER)
        assert len(self.chat.transcript()) == EXCHANGES_KEPT
        assert not Delivery.objects.exclude(status="success").exists()
