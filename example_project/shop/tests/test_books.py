from shop.actors import BOOKKEEPER
from shop.tasks import close_the_books
from shop.tests.case import ShopTestCase


class BookTests(ShopTestCase):
    def setUp(self):
        super().setUp()
        self.order(self.buyer1, "A1")
        self.order(self.buyer2, "A2")
        self.wait()

    def test_the_bookkeeper_gets_the_days_takings_at_four_the_next_morning(self):
        self.wait(hours=15, minutes=59)
        assert self.mail_to(BOOKKEEPER) == []
        self.wait(minutes=1)
        self.wait(days=1)
        [takings] = self.mail_to(BOOKKEEPER)
        assert takings.subject == "Takings of 2030-06-03"
        assert takings.body == "concert: 2 sold, 50.00 EUR"

    def test_a_task_that_runs_twice_mails_once(self):
        self.wait(hours=16)
        result = close_the_books.enqueue(BOOKKEEPER)
        self.wait()
        result.refresh()
        assert result.status == "SUCCESSFUL"
        assert len(self.mail_to(BOOKKEEPER)) == 1
