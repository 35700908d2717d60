def problem(response, status, reason):
    """The document of an error, once its form has been checked."""
    document = response.json()
    assert (response.status_code, document.get("reason")) == (status, reason), document
    assert response["Content-Type"] == "application/problem+json"
    assert document["status"] == status
    assert "no-store" in response["Cache-Control"]
    return document


def result(response):
    assert response.status_code == 200, response.content
    assert response["Content-Type"] == "application/json"
    assert "no-store" in response["Cache-Control"]
    return response.json()["result"]


def everything(response):
    """All that a client can see, but for the clock."""
    headers = {name: value for name, value in response.items() if name != "Expires"}
    return response.status_code, headers, response.content
