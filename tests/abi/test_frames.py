import os
import socket
from contextlib import closing

import pytest

from laneway_abi.errors import Error, Overloaded, error_for
from laneway_abi.protocol.answers import Text
from laneway_abi.protocol.frames import FrameDecoder, FrameError, encode
from laneway_abi.protocol.wire import Wire

FIELDS = [{"type": "text", "id": n, "text": "é" * n} for n in (0, 1, 200)]
STREAM = b"".join(encode(Text(fields["id"], fields["text"])) for fields in FIELDS)


def test_a_frame_is_a_big_endian_length_and_a_msgpack_map():
    assert encode(Text(1, "a")) == b"\0\0\0\x16\x83\xa4type\xa4text\xa2id\x01\xa4text\xa1a"


@pytest.mark.parametrize("piece", [1, 3, 5, 64, len(STREAM)])
def test_frames_come_out_whole_however_the_bytes_arrive(piece):
    decoder, decoded = FrameDecoder(1000), []
    with_half_a_frame = STREAM + STREAM[:9]
    for start in range(0, len(with_half_a_frame), piece):
        decoder.feed(with_half_a_frame[start : start + piece])
        decoded += decoder
    assert decoded == FIELDS


def test_an_oversized_frame_is_refused_from_its_prefix():
    decoder = FrameDecoder(1000)
    decoder.feed((1001).to_bytes(4, "big"))
    with pytest.raises(FrameError, match="1,001 bytes is over the limit of 1,000"):
        list(decoder)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xc1",
        b"\x01",
        b"\x80\x00",
        b"\x81\x90\x01",
        b"\x81\xa1\xff\x01",
        b"\xdd\xff\xff\xff\xff",
        b"\x91" * 5000 + b"\x00",
    ],
    ids=["empty", "reserved", "no map", "trailing", "list key", "bad text", "huge array", "deep"],
)
def test_a_body_that_is_not_one_map_is_refused(body):
    decoder = FrameDecoder(10_000)
    decoder.feed(len(body).to_bytes(4, "big") + body)
    with pytest.raises(FrameError):
        list(decoder)


def test_descriptors_arrive_with_their_frames_through_a_full_socket():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with closing(Wire(ours)) as sender, closing(Wire(theirs)) as receiver:
        for number in range(1, 6):
            fd = os.eventfd(number)
            sender.send(Text(0, "x" * 300_000))
            sender.send(Text(number, ""), [fd])
            os.close(fd)
        assert sender.unsent_bytes
        seen = []
        while len(seen) < 5:
            sender.flush()
            for fields in receiver.receive():
                if fields["id"]:
                    fd = receiver.take_fd()
                    seen.append((fields["id"], os.eventfd_read(fd)))
                    os.close(fd)
    assert seen == [(number, number) for number in range(1, 6)]


def test_an_error_keeps_its_code_even_if_it_is_unknown():
    assert type(error_for("overloaded", "full")) is Overloaded
    newer = error_for("from_the_future", "why")
    assert (type(newer), newer.code, str(newer)) == (Error, "from_the_future", "why")
