"""Bodies and keys, as clients send them."""

import pytest
from django.test import Client

from django_actors.models import Instance, Message
from tests.http.answers import problem, result
from tests.http.conftest import Caller

ECHO = "/tills/t/echo"
TEXT = '{\r\n  "value": "thé"\r\n}\r\n'


def assert_nothing_stored():
    assert not Message.objects.exists()
    assert not Instance.objects.exists()


@pytest.mark.parametrize(
    ("encoding", "content_type"),
    [
        ("utf-8", "application/x-www-form-urlencoded"),
        ("utf-8-sig", "application/json"),
        ("utf-8-sig", 'application/json; charset="UTF-8"'),
        ("utf-16", "application/json"),
        ("utf-16-be", "application/json"),
        ("utf-16", "application/json; charset=utf-16"),
        ("latin-1", "text/plain; charset=ISO-8859-1"),
    ],
)
def test_a_body_is_read_in_its_encoding(caller, encoding, content_type):
    assert result(caller.post(ECHO, TEXT.encode(encoding), content_type=content_type)) == "thé"


def test_no_body_is_no_arguments(caller):
    for body in b"", b"\r\n", b"\xef\xbb\xbf", b"{}":
        assert result(caller.post(ECHO, body)) == "default"
    assert result(caller.request("post", ECHO)) == "default"


def test_decimals_and_datetimes_go_in_as_sent_and_come_out_as_stored(caller):
    body = """{"at": "2030-06-03T10:00:00.250Z", "lines": [
        {"sku": "a", "price": 0.10000000000000000000000000000000010}, {"sku": "b", "price": "9.90"}
    ]}"""
    lines, at = result(caller.post("/tills/t/ring", body))
    assert [line["price"] for line in lines] == ["0.10000000000000000000000000000000010", "9.90"]
    assert at == "2030-06-03T10:00:00.250000+00:00"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"sku": "a", "sku": "b"}', "duplicate name, 'sku'"),
        (b'{"sku": "a"} x', "Extra data: line 1 column 14"),
        (b"sku=tea", "malformed"),
        (b"[]", "list, expected an object"),
        (b'{"sku": "th\xe9"}', "not valid utf-8"),
        (b'{"sku": "a\\u0000"}', "sku holds a NUL"),
        (b'{"sku": "\\ud800"}', "sku holds a lone surrogate"),
        (b'{"sku": "a", "quantity": "2"}', "quantity is str '2', expected int"),
        (b'{"sku": "a", "timeout": 1}', "unexpected argument 'timeout'"),
        (b"{}", "missing a required argument: 'sku'"),
        pytest.param(b"[" * 1_000_000, "over 100 levels", id="deep"),
    ],
)
def test_a_bad_body_gets_400_that_names_the_cause(caller, body, cause):
    assert cause in problem(caller.post("/carts/c/add", body), 400, "bad_input")["detail"]
    assert_nothing_stored()


def test_a_charset_that_is_none_gets_400(caller):
    for charset in "klingon", "punycode", "zlib":
        response = caller.post(ECHO, "{}", content_type=f"application/json; charset={charset}")
        assert charset in problem(response, 400, "bad_input")["detail"]


def test_a_multipart_form_gets_400(caller):
    response = caller.request("post", ECHO, data={"value": "x"})
    assert "multipart" in problem(response, 400, "bad_input")["detail"]


def test_json_that_is_labelled_a_multipart_form_is_not_taken_for_no_body(caller):
    form = "multipart/form-data; boundary=b"
    response = caller.post(ECHO, {"value": "x"}, content_type=form)
    assert "multipart" in problem(response, 400, "bad_input")["detail"]
    assert_nothing_stored()
    for empty in "", "--b--\r\n", "\r\n--b--\r\n":
        assert result(caller.post(ECHO, empty, content_type=form)) == "default"


def test_a_chunked_body_that_wsgi_hides_is_not_taken_for_no_body(admin_user, settings):
    settings.ROOT_URLCONF = "tests.http.urls"
    response = Caller(Client(), admin_user).post(ECHO, **{"Transfer-Encoding": "chunked"})
    assert "Content-Length" in problem(response, 400, "bad_input")["detail"]


def test_too_large_a_body_gets_413_that_names_the_limit(caller, settings, actors_settings):
    actors_settings(MAX_PAYLOAD_BYTES=100)
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 200
    for length, limit in (150, "100"), (250, "200"):
        response = caller.post(ECHO, {"value": "x" * length})
        assert limit in problem(response, 413, "too_large")["detail"]
    assert_nothing_stored()
    assert result(caller.post(ECHO, {"value": "x" * 80})) == "x" * 80


def test_a_key_is_bare_or_quoted(caller):
    keys = {
        "bare key": "bare key",
        ' "quoted " ': "quoted ",
        r'"a\"b\\c"': r'a"b\c',
        r"a\b": r"a\b",
        f'"{"k" * 255}"': "k" * 255,
        "🎟".encode().decode("latin-1"): "🎟",
        "é": "é",
        '"abc";v=1': "abc",
        '"a;b=1"; flag;n=-1.5;s="x;\\"y";t=a/b;b=:YQ==:;q=?0;d=@1;u=%"%c3%a9"': "a;b=1",
        "bare;v=1": "bare;v=1",
    }
    for header, key in keys.items():
        request_id = caller.post(ECHO, key=header).json()["request_id"]
        assert Message.objects.get(request_id=request_id).idempotency_key == key


def test_a_bad_key_gets_400(caller):
    for header in "", '""', "k" * 256, '"open', '"a", "b"', r'"a\n"':
        response = caller.post(ECHO, key=header)
        assert "Idempotency-Key" in problem(response, 400, "bad_input")["detail"]
    assert_nothing_stored()


def test_malformed_parameters_after_a_key_get_400(caller):
    for rest in ";", ";v=", ";V=1", " ;v=1", ';v="open', ";v=1 x", ';v=1, "b"':
        response = caller.post(ECHO, key=f'"a"{rest}')
        assert "Idempotency-Key" in problem(response, 400, "bad_input")["detail"]
    assert_nothing_stored()


def test_require_key_refuses_a_request_with_none(caller):
    response = caller.post("/carts/c/keyed", {"sku": "tea"})
    assert "Idempotency-Key" in problem(response, 400, "bad_input")["detail"]
    assert result(caller.post("/carts/c/keyed", {"sku": "tea"}, key="k")) == 1


def test_too_long_an_actor_id_gets_400(caller):
    response = caller.post(f"/tills/{'t' * 256}/echo")
    assert "actor id has 256 characters" in problem(response, 400, "bad_input")["detail"]


def test_a_subclass_sets_arguments_id_and_key_over_what_the_client_sent(caller):
    response = caller.post("/own?key=mine", '{"owner": -1, "price": 1.50}', key="theirs")
    assert result(response) == f"till of buyer {caller.user.pk} Decimal('1.50') mine"
