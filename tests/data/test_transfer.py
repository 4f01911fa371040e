"""The two ends of a wire, on real sockets that break at awkward moments."""

import contextlib
import pickle
import random
import socket
import threading
from concurrent.futures import CancelledError
from functools import partial
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpugrid.data import store
from gpugrid.data.blobs import Blob
from gpugrid.data.frames import SMALL_BYTES, dumps, loads, section
from gpugrid.data.transfer import client as asking
from gpugrid.data.transfer import server as answering
from gpugrid.data.transfer.attempt import Attempt
from gpugrid.data.transfer.cache import BlobCache
from gpugrid.data.transfer.client import DataClient, TransferFailed
from gpugrid.data.transfer.server import DataServer
from gpugrid.data.wire import Wire
from gpugrid.errors import InputError, JobError
from gpugrid.protocol.transfer import Done, Post, Read, TaskReference, Write
from gpugrid.units import KIB, MIB


def noise(size, seed=0):
    return memoryview(np.random.default_rng(seed).bytes(size))


class Brittle:
    """A socket that breaks once so many bytes have passed."""

    def __init__(self, sock, life):
        self._sock, self._life = sock, life
        self.settimeout, self.close = sock.settimeout, sock.close

    def sendall(self, data):
        self._sock.sendall(data[: self._life])
        self._spend(len(data))

    def recv_into(self, *arguments):
        self._spend(size := self._sock.recv_into(*arguments))
        return size

    def _spend(self, size):
        self._life -= size
        if self._life < 0:
            raise ConnectionResetError


def wire_to(server, life=None):
    near, far = socket.socketpair()
    threading.Thread(target=server.serve, args=(Wire(far),), daemon=True).start()
    return Wire(near if life is None else Brittle(near, life))


@pytest.fixture
def server():
    return DataServer()


@pytest.fixture
def client(server):
    with DataClient(lambda: wire_to(server)) as client:
        yield client


@given(st.lists(st.binary(max_size=9), max_size=6), st.integers(0, 60), st.integers(0, 60))
def test_a_section_is_a_slice_of_the_frames_laid_end_to_end(frames, offset, size):
    parts = section(list(map(memoryview, frames)), offset, size)
    assert b"".join(parts) == b"".join(frames)[offset : offset + size]


def test_large_arrays_are_not_copied_and_keep_their_order_and_type():
    arrays = [np.arange(10**5).reshape(100, -1).T, np.ones(10**5, ">f4"), np.arange(5)]
    frames = dumps({"arrays": arrays, "strided": arrays[1][::2]})
    assert len(frames) == 3 and np.shares_memory(np.asarray(frames[1]), arrays[0])
    back = loads(frames)
    for before, after in zip(arrays, back["arrays"], strict=True):
        assert after.dtype == before.dtype and np.array_equal(before, after)
    assert back["arrays"][2].flags.writeable and back["strided"].size == 50_000


def test_a_large_blob_travels_by_name_only_where_a_home_takes_its_bytes():
    large, small, blobs = Blob.of(noise(MIB)), Blob.of(b"abc"), {}
    frames = dumps([large, small], blobs)
    assert sum(frame.nbytes for frame in frames) < KIB and blobs == {large.name: large.data}
    assert [blob.data for blob in loads(frames)] == [None, b"abc"]
    for copy in (loads(dumps(large)), pickle.loads(pickle.dumps(large, 4))):
        assert (copy, copy.data) == (large, large.data)


@pytest.mark.parametrize("seed", range(4))
def test_each_message_is_handled_once_however_the_wires_break(server, seed, monkeypatch):
    monkeypatch.setattr(asking, "_RETRY_S", 0)
    chance, handled = random.Random(seed), []

    def reverse(message):
        handled.append(list(map(bytes, message.frames)))
        return message.frames[::-1]

    server.boxes["box"] = reverse
    sizes = [0, 1, 100, SMALL_BYTES, SMALL_BYTES + 1, MIB + 1, 3 * MIB]
    sent = [
        [noise(size, n) for size in chance.choices(sizes, k=chance.randrange(4))] for n in range(25)
    ]
    lives = [0, 20, 90, 150, 300, 70 * KIB, MIB, 4 * MIB]
    with DataClient(lambda: wire_to(server, chance.choice(lives))) as client:
        for frames in sent:
            assert list(map(bytes, client.post("box", frames))) == list(map(bytes, frames[::-1]))
    assert handled == [list(map(bytes, frames)) for frames in sent]


def test_a_stalled_piece_cannot_write_into_a_message_that_has_been_handled(server):
    got, size = [], 2 * SMALL_BYTES
    server.boxes["box"] = lambda message: got.extend(message.frames) or ()
    near, far = socket.socketpair()
    stalled = threading.Thread(target=server.serve, args=(Wire(far),))
    stalled.start()
    with contextlib.suppress(ConnectionResetError):
        Wire(Brittle(near, 1000)).send(Write("box", "id", [size], 0), [noise(size, 1)])
    wire = wire_to(server)
    while not any(each._writers for each in server._exchanges.values()):
        pass
    wire.send(Write("box", "id", [size], 0), [noise(size)])
    assert wire.receive() == Done()
    wire.send(Post("box", "id", [size], ""))
    wire.receive()
    stalled.join(10)
    assert not stalled.is_alive() and got == [noise(size)]


def test_a_reply_is_kept_only_while_a_copy_of_its_message_may_come(server, client):
    calls = count(1)
    server.boxes["box"] = lambda _: [memoryview(b"%d" % next(calls))]
    for _ in range(5):
        client.post("box", [])
    assert len(server._exchanges) == 1

    def post(wire, request):
        wire.send(request)
        return wire.receive_frames()

    given_up, wire = wire_to(server), wire_to(server)
    assert post(wire, Post("box", "twice", [], "")) == [b"6"]
    assert post(wire, Post("box", "next", [], "", is_first=True)) == [b"7"]
    assert post(given_up, Post("box", "twice", [], "", is_first=True)) == [b"6"]


def test_a_slow_handler_is_waited_for_and_not_called_again(server, client, monkeypatch):
    monkeypatch.setattr(asking, "STALL_S", 0.1)
    monkeypatch.setattr(answering, "WAIT_S", 0.02)
    calls = count(1)
    server.boxes["box"] = lambda _: threading.Event().wait(0.6) or [memoryview(b"%d" % next(calls))]
    assert client.post("box", []) == [b"1"] and next(calls) == 2


def test_a_handler_knows_the_attempt_and_its_errors_reach_it(server, client):
    def refuse(message):
        raise InputError(f"not in {message.attempt}")

    server.boxes.update(refuse=refuse, bug=lambda _: 1 / 0)
    with pytest.raises(InputError, match="not in first"):
        client.post("refuse", [], "first")
    with pytest.raises(JobError, match="ZeroDivisionError"):
        client.post("bug", [noise(MIB)])


def test_what_has_gone_fails_at_once_and_leaves_the_wire_usable(server, client):
    server.offers["here"] = [noise(10)]
    for ask in (
        lambda: client.post("closed", [noise(5 * MIB)]),
        lambda: client.fetch("withdrawn", [10]),
        lambda: client.fetch("here", [11]),
    ):
        with pytest.raises(TransferFailed, match="no longer there"):
            ask()
    assert client.fetch("here", [4, 6]) == [noise(10)[:4], noise(10)[4:]]


def test_an_end_that_stays_away_is_given_up_and_a_cancel_ends_the_wait():
    def refused():
        raise ConnectionRefusedError

    with DataClient(refused, patience_s=0.1) as client, pytest.raises(TransferFailed):
        client.fetch("key", [1])
    with DataClient(refused) as client, pytest.raises(CancelledError):
        client.fetch("key", [1], iter([False, True]).__next__)


def test_the_store_keeps_whole_blobs_and_takes_each_once(server, client, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SEGMENT_BYTES", MIB)
    sent, post = [], partial(client.post, "blobs")
    blobs = store.BlobStore(tmp_path)
    server.finders.append(lambda request: [blobs.get(request.key)])
    server.boxes["blobs"] = lambda got: sent.append(got.frames[1].nbytes) or blobs.take(got.frames)
    for size in (0, 5, MIB, 3 * MIB + 1):
        for _ in range(2):
            store.upload(post, blob := Blob.of(noise(size)))
        assert store.download(client, blob) == blobs.get(blob.name) == blob.data
    sizes = sorted(store.BlobStore(tmp_path).sizes().values())
    assert (sizes, sum(sent)) == ([0, 5, MIB, 3 * MIB + 1], sum(sizes))

    changing = Blob.of(data := bytearray(2 * MIB))
    data[-1] = 1
    with pytest.raises(JobError, match="changed while it was sent"):
        store.upload(post, changing)
    with pytest.raises(InputError, match="not a blob's name"):
        store.upload(post, Blob("../escape", 1, noise(1)))
    assert len(list(tmp_path.iterdir())) == 4
    (tmp_path / blob.name).write_bytes(noise(blob.size, 1))
    with pytest.raises(JobError, match="damaged"):
        store.download(client, blob)
    store.upload(post, blob)
    assert store.download(client, blob) == blob.data


class Fed(Attempt):
    """Its peers and its home answer with the given bytes."""

    def __init__(self, cache, peers, home):
        super().__init__(cache, TaskReference("submitter", "key", [], None, True), bool)
        self.answers, self.asked = {True: peers, False: home}, []

    def send(self, frames):
        raise NotImplementedError

    def _fill(self, copy, home, ask_peers):
        self.asked.append("peers" if ask_peers else "home")
        copy.data[:] = self.answers[ask_peers]
        copy.advance(copy.data.nbytes)


def fetched(cache, data, peers=None, home=None):
    attempt = Fed(cache, peers or data, home or data)
    view = attempt.fetch(Blob(Blob.of(data).name, len(data)))
    assert view == data and view.readonly
    return attempt


def test_wrong_bytes_from_a_peer_are_replaced_and_from_the_home_are_an_error():
    assert fetched(BlobCache(9), b"right", peers=b"wrong").asked == ["peers", "home"]
    with pytest.raises(JobError, match="changed while the job ran"):
        fetched(cache := BlobCache(9), b"right", b"wrong", b"wrong")
    assert fetched(cache, b"right").asked == ["peers"]


def test_the_cache_keeps_the_latest_within_its_cap_and_whatever_a_task_holds():
    cache, misses = BlobCache(8), []
    for data in (b"aaaa", b"bbbb", b"aaaa", b"cccc", b"aaaa", b"bbbb"):
        misses.append(bool(fetched(cache, data).asked))
    assert misses == [True, True, False, True, False, True]
    holder = fetched(cache, b"above the cap")
    assert not fetched(cache, b"above the cap").asked
    del holder
    assert fetched(cache, b"above the cap").asked and not fetched(cache, b"bbbb").asked


def test_a_peer_reads_a_copy_as_it_arrives_and_learns_if_it_fails(server, client):
    server.finders.append((cache := BlobCache(0)).find)
    copy, _ = cache.claim(blob := Blob.of(noise(4 * MIB)))
    reading = client.read(copy.key, [got := memoryview(bytearray(blob.size))])
    copy.data[:MIB] = blob.data[:MIB]
    copy.advance(MIB)
    assert next(reading) == MIB and got[:MIB] == blob.data[:MIB]
    copy.end()
    with pytest.raises(TransferFailed):
        next(reading)
    assert cache.find(Read(copy.key, 0, 1)) is None
