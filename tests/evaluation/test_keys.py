"""Which key goes to which host. No request leaves the process: the client's transport is a mock."""

import json
import sys

import openai
import pytest

from dlmsteer import InputError
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.evaluation.recipes.recipe import read_recipe

RECIPE = """
[tasks.tone]
corpus = "mine.csv"
judge = {{ name = "llm:m", rubric = "politeness", url = "https://judge.example/v1"{more} }}
[methods.ours]
"""


@pytest.fixture
def sent(monkeypatch, tmp_path):
    """The requests that were made. A path that starts with /moved is redirected."""
    http = sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]
    requests = []

    def answer(transport, request):
        requests.append(request)
        if request.url.path.startswith("/moved"):
            return http.Response(307, headers={"Location": "https://elsewhere.example/v1/chat/completions"})
        return http.Response(200, json={"choices": [{"message": {"content": "polite"}, "finish_reason": "stop"}]})

    monkeypatch.setattr(http.HTTPTransport, "handle_request", answer)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private-team")
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, f"private-{name}")
    monkeypatch.setenv("MY_KEY", "mine")
    return requests


def ask(**options):
    return JudgeSpec(name="llm:m", rubric="politeness", **options).load([]).alone(["Thanks"])[0].label


def test_openai_gets_its_key_and_account(sent):
    assert ask() == "polite"
    assert sent[0].headers["Authorization"] == "Bearer private-OPENAI_API_KEY"
    assert sent[0].headers["OpenAI-Project"] == "private-OPENAI_PROJECT_ID"


@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.parametrize(
    "url",
    [
        "https://judge.example/v1",
        "https://api.openai.com.judge.example/v1",
        "https://api.openai.com@judge.example/v1",
        "https://judge.example/api.openai.com",
        "http://api.openai.com/v1",
    ],
)
def test_another_address_gets_nothing_of_openais(sent, monkeypatch, url, by_variable):
    if by_variable:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
    assert ask(url=None if by_variable else url) == "polite"
    assert [value for value in sent[0].headers.values() if "private" in value] == []


def test_another_host_gets_only_the_key_named_for_it(sent):
    ask(url="https://judge.example/v1", key_env="MY_KEY")
    assert sent[0].headers["Authorization"] == "Bearer mine"
    assert not any("private" in value for value in sent[0].headers.values())
    assert json.loads(sent[0].content)["model"] == "m"


def test_a_password_in_an_address_is_sent_in_a_header_alone(sent):
    ask(url="https://ann:p%40ss@judge.example/v1")
    assert (sent[0].headers["Authorization"], sent[0].url.userinfo) == ("Basic YW5uOnBAc3M=", b"")


def test_a_redirect_is_not_followed(sent):
    with pytest.raises(InputError, match="gave no answer"):
        ask(url="https://judge.example/moved", key_env="MY_KEY")
    assert [request.url.host for request in sent] == ["judge.example"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "judge.example/v1"}, "Write it whole"),
        ({"url": "http://judge.example:port"}, "Write it whole"),
        ({"key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY holds no API key"),
    ],
)
def test_mistakes_are_named_before_any_request(sent, options, cause):
    with pytest.raises(InputError, match=cause):
        ask(**options)
    assert not sent


def test_a_recipe_chooses_neither_a_key_nor_where_one_goes(write):
    with pytest.raises(InputError, match="cannot choose a key"):
        read_recipe(write("a.toml", RECIPE.format(more=', key_env = "MY_KEY"')))
    recipe = read_recipe(write("b.toml", RECIPE.format(more="")))
    with pytest.raises(InputError, match="--judge-url https://judge.example"):
        recipe.judged_by(None, None, "MY_KEY").check_trust([])
    judge = recipe.judged_by(None, "https://mine.example/v1", "MY_KEY").tasks["tone"].judge
    assert (judge["url"], judge["key_env"]) == ("https://mine.example/v1", "MY_KEY")
