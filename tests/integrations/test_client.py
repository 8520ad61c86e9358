"""The one client of endpoints, as the generator, the drafter, the reader and the judge use it. All is on loopback."""

import json
import logging
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import ExitStack
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

import dlmsteer
from dlmsteer import InputError, SteeringWarning
from dlmsteer.errors import AnswerError, EndpointError
from dlmsteer.evaluation.judges import JudgeSpec
from dlmsteer.names import parse_endpoint
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.rewrite.chats import Form, RemoteChat
from tests import servers

ROWS = [f"Row {number}" for number in range(12)]
ONE_BLANK = Form((("system", "Answer."),))
TWO_BLANKS = Form((("system", "Compare."),), ("Faithful:", "Fluent:"))


def completion(content, ending="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}, "finish_reason": ending}
    return 200, {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}


def refusal(status, message, param=None):
    return status, {"error": {"message": message, "param": param}}


def asked(body):
    return body["messages"][-1]["content"]


@pytest.fixture
def endpoint(checkpoint, monkeypatch, tmp_path):
    """endpoint(script) starts a server, and returns its NAME@URL and the bodies that it gets."""
    monkeypatch.setattr("dlmsteer.defaults.MODEL", str(checkpoint()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def start(script):
        bodies = []

        def respond(raw):
            bodies.append(body := json.loads(raw))
            status, answer = script(body)
            return status, answer if isinstance(answer, bytes) else json.dumps(answer).encode()

        return f"m@{stack.enter_context(servers.serving(respond))}/v1", bodies

    with ExitStack() as stack:
        yield start


def generated(name, texts=ROWS):
    return [each.text for each in dlmsteer.load(name).generate(texts)]


def drafted(name, texts=ROWS):
    requests = [Request(text, index=index) for index, text in enumerate(texts)]
    writing = RemoteChat(parse_endpoint(name), None).write(requests, 0.5)
    while True:
        try:
            next(writing)
        except StopIteration as end:
            return [each.text for each in end.value]


def read(name, texts=ROWS, form=ONE_BLANK):
    return RemoteChat(parse_endpoint(name), None).read(form, texts)


def judged(name, texts=ROWS):
    judge = JudgeSpec(name="llm:m", rubric="politeness", url=parse_endpoint(name).url).load([])
    return [verdict.label for verdict in judge.alone(texts)]


def test_requests_and_the_scripted_answers_have_the_openai_packages_types(endpoint):
    ChatCompletion.model_validate(completion("Yes")[1])
    name, bodies = endpoint(lambda body: refusal(400, "No max_tokens") if "max_tokens" in body else completion("Yes"))
    for use in (generated, drafted, read, judged):
        use(name, ["Hello"])
    assert {field for body in bodies for field in body} <= CompletionCreateParamsBase.__annotations__.keys()


@pytest.mark.parametrize("use", [generated, drafted, read])
@pytest.mark.parametrize(
    ("fields", "refuse"),
    [
        (["max_tokens", "temperature", "reasoning_effort"], lambda field: refusal(400, "Not with this model", field)),
        (["seed", "temperature"], lambda field: refusal(400, "This model takes no seed, min_p or temperature.")),
        (["seed", "logprobs"], lambda field: (400, [{"error": {"message": f'Unknown name "{field.title()}"'}}])),
        (["logprobs", "top_logprobs"], lambda field: refusal(403, "This account may not ask for logprobs")),
        (["reasoning_effort", "seed"], lambda field: (422, {"detail": [{"loc": ["body", field]}]})),
        (["reasoning_effort"], lambda field: refusal(400, "This model cannot think")),
    ],
)
def test_a_refused_field_is_dropped_or_renamed_once_for_the_run(endpoint, use, fields, refuse):
    name, bodies = endpoint(lambda body: next((refuse(each) for each in fields if each in body), completion("Yes")))
    assert use(name) == [[4.0] if use is read else "Yes"] * len(ROWS)
    assert len(bodies) <= len(ROWS) + len(fields)
    assert all({"max_tokens", "max_completion_tokens"} & body.keys() for body in bodies)


def test_a_refusal_of_one_text_changes_no_other_request(endpoint):
    def script(body):
        return refusal(400, "Blocked: 'the temperature'") if asked(body) == ROWS[0] else completion("Fine")

    name, bodies = endpoint(script)
    assert drafted(name) == [None, *["Fine"] * 11]
    assert all("temperature" in body for body in bodies if asked(body) != ROWS[0])


def test_a_prompt_that_is_too_long_costs_no_other_row_its_limit(endpoint):
    def script(body):
        if body["prompt"] == "Long" and "max_tokens" in body:
            return refusal(400, "max_tokens is too large for this prompt")
        return 200, {"choices": [{"text": str(body.get("max_tokens")), "finish_reason": "length"}]}

    results = dlmsteer.load(endpoint(script)[0]).generate(["Long", "Short"], chat=False, max_new_tokens=40)
    assert [each.text for each in results] == [None, "40"]


def test_what_the_user_asked_for_is_never_dropped_in_silence(endpoint, checkpoint):
    def script(body):
        named = {"stop", "top_p", "logit_bias"} & body.keys()
        return refusal(400, f"Unsupported: {named}") if named else completion("One; two", "length")

    name, _ = endpoint(script)
    model = dlmsteer.load(f"{checkpoint('chat')}{name[1:]}")
    with pytest.warns(SteeringWarning, match="refuses top_p"):
        [result] = model.generate("Count", stop=";", top_p=0.5)
    assert (result.text, result.finish_reason) == ("One", "stop")
    with pytest.raises(InputError, match="refuses logit_bias"):
        model.generate("Count", steer="sentiment=positive@2")


@pytest.mark.parametrize("use", [generated, drafted, read])
@pytest.mark.parametrize("kind", ["obeys", "inline", "apart", "hidden"])
def test_thought_is_asked_off_or_given_room_and_is_never_output(endpoint, use, kind):
    def script(body):
        has_room = body["max_tokens"] > 2000
        if kind == "obeys" and body.get("reasoning_effort") == "none":
            return completion("No")
        if kind == "inline":
            return completion("<think>Yes.</think>\n\nNo") if has_room else completion("<think>Hm: Yes", "length")
        thought = {} if kind == "hidden" else {"reasoning": "Yes."}
        return completion("No", **thought) if has_room else completion("", "length", **thought)

    name, bodies = endpoint(script)
    assert use(name) == [[-4.0] if use is read else "No"] * len(ROWS)
    assert len(bodies) == len(ROWS) + (kind != "obeys")


@pytest.mark.parametrize(
    "answer",
    [
        completion("<think>\nFaithful: Yes\nFluent: Yes", "length"),
        completion("Faithful: Yes\nFluent: Yes", "length"),
        completion("Faithful: Yes, no detail is missing"),
        completion("Fluent: Yes\nFaithful: No"),
        completion("I should say Yes or No.\nFluent: Yes"),
        completion("Faithful: No, wait. Yes\nFluent: Yes"),
    ],
)
def test_a_cut_or_unclear_answer_is_an_error(endpoint, answer):
    [error] = read(endpoint(lambda body: answer)[0], ["Well?"], TWO_BLANKS)
    assert isinstance(error, AnswerError)


def test_a_reason_after_an_answer_is_no_answer(endpoint):
    name, _ = endpoint(lambda body: completion("**Faithful:** Yes, no detail is missing.\n**Fluent:** No"))
    assert read(name, ["Well?"], TWO_BLANKS) == [[4.0, -4.0]]


@pytest.mark.parametrize("use", [generated, drafted])
@pytest.mark.parametrize(
    "answer",
    [
        completion("Half of", "content_filter"),
        completion("Half of", "abort"),
        completion("Sorry.", refusal="I decline."),
        completion([{"type": "refusal", "refusal": "I decline."}]),
        completion("<think>On and on", "length"),
        (200, b'{"choices": [{"message": {"conte'),
        (200, {"error": "overloaded"}),
    ],
)
def test_an_answer_that_is_not_whole_fails_its_row_alone(endpoint, use, answer):
    name, _ = endpoint(lambda body: answer if asked(body) == "b" else completion("Fine"))
    assert use(name, ["a", "b", "c"]) == ["Fine", None, "Fine"]


@pytest.mark.parametrize("use", [generated, drafted, judged])
def test_a_list_of_parts_is_read(endpoint, use):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "pol"}, {"type": "text", "text": "ite"}]
    assert use(endpoint(lambda body: completion(parts))[0], ["Hello"]) == ["polite"]


@pytest.mark.parametrize("use", [generated, drafted, read, judged])
def test_a_wrong_key_or_a_closed_port_ends_the_run_at_once(endpoint, monkeypatch, use):
    name, bodies = endpoint(lambda body: refusal(401, "Who are you?"))
    with pytest.raises(EndpointError, match="401.*key-env"):
        use(name)
    assert len(bodies) == 1
    monkeypatch.setattr("dlmsteer.models.endpoints._RETRIES", 0)
    with servers.serving(None) as address:
        pass
    with pytest.raises(EndpointError, match="Cannot use m at"):
        use(f"m@{address}")


@pytest.mark.parametrize("status", [400, 401, 404, 500])
@pytest.mark.parametrize("key_env", [None, "MY_KEY", "UNSET_KEY"])
def test_no_password_or_key_is_shown(endpoint, model, monkeypatch, caplog, status, key_env):
    monkeypatch.setenv("MY_KEY", "key-tangerine")
    caplog.set_level(logging.INFO)
    basic = b64encode(b"ann:tangerine").decode()
    name, _ = endpoint(lambda body: refusal(status, f"Rejected {'key-tangerine' if key_env else basic}"))
    name = name.replace("://", "://ann:tangerine@")
    remote = dlmsteer.load(name)
    shown = [repr(remote)]
    for call in (
        lambda: remote.generate("Hello", key_env=key_env),
        lambda: model.rewrite("Hand it over.", style="kind", drafter=name, reader=name, key_env=key_env),
    ):
        try:
            shown += [each.error for each in call()]
        except InputError as error:
            shown.append(str(error))
    assert [text for text in [*shown, caplog.text] if "tangerine" in text or basic in text] == []


def test_an_endpoint_that_hangs_does_not_keep_the_process(endpoint):
    release = threading.Event()

    def script(body):
        if asked(body) == "hang":
            release.wait(60)
            return 200, b""  # its client has gone
        return completion("Fine")

    name, _ = endpoint(script)
    code = f"""
from dlmsteer.models.endpoints import Client
from dlmsteer.names import parse_endpoint
client = Client(parse_endpoint({name!r}), None, "")
answers = client.map(lambda text: client.ask([("user", text)]), ["a", "b", "hang"])
next(answers), next(answers)
"""
    try:
        subprocess.run([sys.executable, "-c", code], check=True, timeout=45)
    finally:
        release.set()


def test_a_verdict_that_is_filtered_or_damaged_is_asked_again(endpoint, tmp_path):
    ending = "content_filter"
    name, bodies = endpoint(lambda body: completion("polite", "stop" if "Ta" in asked(body) else ending))
    with pytest.warns(SteeringWarning, match="content_filter"):
        assert judged(name, ["Ta", "Oi"]) == ["polite", None]
    [entry] = Path(tmp_path, "cache/dlmsteer/verdicts").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"polite", b"polity"))
    ending = "stop"
    assert (judged(name, ["Ta", "Oi"]), len(bodies)) == (["polite", "polite"], 4)


def test_an_endpoint_says_that_it_cannot_check(endpoint):
    with pytest.raises(InputError, match="reader"):
        dlmsteer.load(endpoint(None)[0]).check("Hello", style="kind")
