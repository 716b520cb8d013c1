"""A server that fails, lies or changes its files costs time or gives an error, and never a wrong byte."""

import os
import random
import signal
import threading

import pytest
from checkpoints import assert_mentions
from harness import listed
from remote_fixtures import write_wide_model
from saving import write_model
from servers import Reply, cut, first_times


def shift_range(reply):
    """Says truthfully that it sends other bytes than were asked for."""
    reply.body = bytes(len(reply.body))
    reply.headers["Content-Range"] = (
        f"bytes 0-{len(reply.body) - 1}/{reply.headers['Content-Range'].split('/')[1]}"
    )


def shorten_range(reply):
    first, total = (
        int(reply.headers["Content-Range"][6:].split("-")[0]),
        reply.headers["Content-Range"].split("/")[1],
    )
    reply.body = reply.body[: (len(reply.body) + 1) // 2]
    reply.headers["Content-Range"] = f"bytes {first}-{first + len(reply.body) - 1}/{total}"


def end_without_length(reply):
    reply.headers["Content-Length"] = None
    cut(reply)


def prefix_junk(reply):
    reply.body = b"junk" + bytes(reply.body)


def prefix_junk_without_length(reply):
    prefix_junk(reply)
    reply.headers["Content-Length"] = None
    cut(reply, share=1)


FAULTS = {
    "reset": lambda reply: cut(reply, "reset"),
    "short": cut,
    "short without a length": end_without_length,
    "empty": lambda reply: cut(reply, share=0),
    "429": lambda reply: Reply(429, headers={"Retry-After": "0"}),
    "500": lambda reply: Reply(500, b"<html>sorry"),
    "503": lambda reply: Reply(503, b"<Error><Code>SlowDown</Code></Error>"),
    "another range": shift_range,
    "a part of the range": shorten_range,
    "too long": prefix_junk,
    "too long without a length": prefix_junk_without_length,
    "compressed": lambda reply: Reply(
        206, bytes(len(reply.body)), reply.headers | {"Content-Encoding": "gzip"}
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_mended(client, server, wide, fault):
    server.meddle = first_times(4, FAULTS[fault])
    assert client.tensors("s3://bucket") == wide


@pytest.mark.parametrize("top", ["s3://bucket", "hf://org/name", "{url}"])
def test_one_request_in_five_fails(client, server, wide, top):
    dice = random.Random(top)
    anywhere = [FAULTS[name] for name in ("reset", "short", "empty", "429", "500", "503")]
    server.meddle = lambda request, reply: dice.choice(anywhere)(reply) if dice.random() < 0.2 else None
    report = client.report(top.format(url=server.url), "--chunk-size", "256KiB")
    assert {0: listed(report["ranks"][0])} == wide
    assert "requests-retried" in [each["code"] for each in report["diagnostics"]]


@pytest.mark.parametrize("ending", ["closed", "silent"])
def test_a_retry_goes_on_where_the_reply_stopped(client, server, site, wide, ending):
    server.meddle = first_times(3, lambda reply: cut(reply, ending))
    assert client.tensors("s3://bucket", "--timeout", 8) == wide
    assert server.sent < sum(path.stat().st_size for path in site.iterdir()) + 10_000


@pytest.mark.parametrize(
    ("fault", "parts"),
    [
        (FAULTS["503"], ["HTTP 503 (SlowDown)", "--timeout"]),
        (lambda reply: cut(reply, "silent", 0), ["nothing came", "--timeout"]),
        (lambda reply: Reply(429, headers={"RateLimit": '"api";r=0;t=300'}), ["HTTP 429", "pause of 300 s"]),
        (lambda reply: Reply(404), ["HTTP 404"]),
        (shift_range, ["another range"]),
        (lambda reply: Reply(302, headers={"Location": "?again"}), ["redirects more than"]),
        (lambda reply: Reply(302, headers={"Location": "file:///dev/null"}), ["not secure"]),
    ],
)
def test_a_lasting_fault_ends_the_load(client, server, wide, fault, parts):
    server.meddle = first_times(10_000, fault)
    timeout = 1 if "--timeout" in parts else 200
    message = client.error(1, "s3://bucket", "--timeout", timeout, "--threads", 1, "--queue-depth", 1)
    assert_mentions(message, "s3://bucket/model-0000", *parts)


def test_a_config_that_cannot_be_had_is_not_taken_for_an_absent_one(client, server, site):
    write_model(site)
    server.meddle = first_times(10_000, FAULTS["500"], lambda request: request.path.endswith("config.json"))
    message = client.error(1, "s3://bucket/model.safetensors", "--dtype", "bf16", "--timeout", 1)
    assert_mentions(message, "config.json", "HTTP 500")


@pytest.mark.parametrize("pin", ["If-Match", "ETag", "Last-Modified"])
def test_a_file_that_changes_is_an_error(client, server, site, wide, pin):
    changing = threading.Lock()

    def meddle(request, reply):
        if request.is_for_data and changing.acquire(blocking=False):
            write_wide_model(site.parent / "new", seed=1)
            for path in (site.parent / "new").iterdir():
                os.replace(path, site / path.name)
            return Reply(500)
        if pin == "ETag" and "ETag" in reply.headers:
            reply.headers["ETag"] = "W/" + reply.headers["ETag"]
        if pin == "Last-Modified":
            reply.headers["Last-Modified"] = reply.headers.pop("ETag", None)

    server.meddle = meddle
    assert_mentions(client.error(1, server.url), ".safetensors changed on the server")
    assert any("if-match" in each.headers for each in server.requests) == (pin == "If-Match")


def test_files_that_nothing_pins_get_a_warning(client, server, wide, tmp_path):
    server.meddle = lambda request, reply: reply.headers.update(ETag=None)
    assert [each["code"] for each in client.report(server.url)["diagnostics"]] == ["files-unpinned"]
    assert_mentions(
        client.error(5, server.url, "--download", tmp_path / "kept"), "neither an ETag nor a date"
    )


def test_a_range_with_the_status_200(client, server, wide):
    server.meddle = lambda request, reply: setattr(reply, "status", 200) if reply.status == 206 else None
    assert client.tensors("s3://bucket") == wide


def test_a_server_without_ranges_serves_only_small_files(client, server, site, wide):
    write_model(site / "small")
    server.meddle = lambda request, reply: (
        Reply(200, (site / request.path[1:]).read_bytes(), {"ETag": '"1"'}) if reply.status != 404 else None
    )
    assert client.tensors(f"{server.url}/small") == client.tensors(site / "small")
    assert_mentions(
        client.error(1, server.url, "--threads", 1, "--queue-depth", 1), "ignores the Range header"
    )


@pytest.mark.parametrize("stage", ["opening", "config", "loading", "waiting"])
def test_ctrl_c_needs_no_answer_from_the_server(client, server, wide, monkeypatch, stage):
    reached = threading.Event()

    def meddle(request, reply):
        if (
            stage == "opening"
            or request.is_for_data
            or (stage, request.path) == ("config", "/bucket/config.json")
        ):
            reached.set()
            return Reply(503, headers={"Retry-After": "5000"}) if stage == "waiting" else cut(reply, "silent")

    server.meddle = meddle
    for name, value in client.env.items():
        monkeypatch.setenv(name, value)
    words = ["s3://bucket/model.safetensors.index.json", "--tp", 2] if stage == "config" else ["s3://bucket"]
    with client.started(*words, "--timeout", 80_000) as process:
        assert reached.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
