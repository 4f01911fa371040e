"""The loop in C that reads TLS records, on real connections."""

import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpugrid import config
from gpugrid.connect.tls import Credential
from gpugrid.data import tls_reader
from gpugrid.data.wire import Wire
from gpugrid.deploy import membership
from gpugrid.protocol.transfer import Done
from gpugrid.units import MIB
from hatch_build import compile_library
from tests.data.test_transfer import noise


@pytest.fixture(params=["compiled", "absent"])
def is_compiled(request, tmp_path, monkeypatch):
    if request.param == "compiled":
        if not shutil.which("cc"):
            pytest.skip("no C compiler")
        compile_library(tls_reader.LIBRARY.with_name("tls_reader.c"), tmp_path / "reader.so")
    monkeypatch.setattr(tls_reader, "LIBRARY", tmp_path / "reader.so")
    monkeypatch.setattr(tls_reader, "load_library", tls_reader.load_library.__wrapped__)
    return request.param == "compiled"


@pytest.fixture
def ends(tmp_path):
    membership.found(tmp_path / "head", "127.0.0.1", None)
    credential = Credential(config.load(tmp_path / "head/scheduler.toml").tls, 0)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        dialled = socket.create_connection(listener.getsockname())
        near = thread.submit(credential.client.wrap_socket, dialled)
        with credential.server.wrap_socket(listener.accept()[0], True) as far, near.result():
            far.settimeout(20)
            yield near.result(), far


def test_one_call_reads_many_records_and_no_byte_too_many(ends, is_compiled):
    near, far = ends
    near.sendall(sent := noise(70_000))
    count = tls_reader.read_records(far, got := memoryview(bytearray(60_001)))
    assert count == (60_001 if is_compiled else 0) and got[:count] == sent[:count]
    assert far.recv(1) == sent[count : count + 1]


def test_a_message_arrives_whole_across_a_pause(ends, is_compiled):
    near, far = ends
    sent = noise(3 * MIB)

    def send_slowly():
        Wire(near).send(Done(), [])
        near.sendall(sent[:MIB])
        time.sleep(0.3)
        near.sendall(sent[MIB:])

    threading.Thread(target=send_slowly).start()
    (wire := Wire(far)).receive()
    wire.unread = sent.nbytes
    wire.read_into([got := memoryview(bytearray(sent.nbytes))])
    assert got == sent


@pytest.mark.parametrize("fault", ["silence", "hang-up", "forged bytes"])
def test_a_broken_message_is_an_error(ends, is_compiled, fault):
    near, far = ends
    near.sendall(noise(70_000))
    if fault == "hang-up":
        Wire(near).cut()
    elif fault == "forged bytes":
        socket.socket.sendall(near, b"\x17\x03\x03\x00\x40" + bytes(64))
    far.settimeout(0.2)
    (wire := Wire(far)).unread = MIB
    with pytest.raises(OSError) as raised:
        wire.read_into([memoryview(bytearray(MIB))])
    assert isinstance(raised.value, TimeoutError) == (fault == "silence")
