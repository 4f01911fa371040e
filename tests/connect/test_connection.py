import socket
import threading

import pytest

from gpugrid import config, connect
from gpugrid.errors import InputError, JobError
from tests.scheduler_plugins.lab import Lab


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("head", "tls://head:8786"),
        (" TLS://head.lab:9/ ", "tls://head.lab:9"),
        ("localhost:1", "tcp://localhost:1"),
        ("[::1]", "tcp://[::1]:8786"),
        ("tls://127.0.0.1", "tls://127.0.0.1:8786"),
    ],
)
def test_an_address_off_loopback_means_tls(text, address):
    assert str(connect.parse_address(text)) == address


@pytest.mark.parametrize(
    "text", ["", "http://head", "head:65536", "tcp://head", "tcp://127.0.0.1.lab"]
)
def test_a_bad_or_unprotected_address_is_refused(text):
    with pytest.raises(InputError, match="tls://"):
        connect.parse_address(text)


@pytest.mark.parametrize(
    ("greeting", "message"),
    [(None, "cannot reach"), (b"", "does not answer"), (b"SSH-2.0-OpenSSH\r\n", "not a scheduler")],
)
def test_a_port_without_a_scheduler_is_explained(greeting, message):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        accepted = []

        def greet():
            accepted.append(port.accept()[0])
            accepted[0].sendall(greeting)

        if greeting is not None:
            port.listen()
        if greeting:
            threading.Thread(target=greet, daemon=True).start()
        address, timeout_s = f"127.0.0.1:{port.getsockname()[1]}", 0.2 if greeting == b"" else 60
        with pytest.raises(JobError, match=message):
            connect.call(address, "gpugrid_status", config.Settings(), timeout_s)
        for sock in accepted:
            sock.close()


def test_a_stock_scheduler_is_told_from_ours(tmp_path):
    with Lab(tmp_path, plugin=False) as lab, pytest.raises(JobError, match="--preload"):
        lab.call("gpugrid_status")


def test_a_scheduler_that_stops_is_not_taken_for_one_with_tls(tmp_path):
    with Lab(tmp_path) as lab:
        connection = connect.Connection(lab.scheduler.address, config.Settings())
        connection.call("gpugrid_status")
    with connection, pytest.raises(JobError, match="hung up; check"):
        connection.call("gpugrid_status")
