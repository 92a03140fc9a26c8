"""The short way with WebSocket frames, against the library's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from opwire.wire.frames import Bypass, frame_of

SIZES = [0, 1, 125, 126, 127, 65535, 65536]


def reader_of(masked):
    return Protocol(Side.SERVER if masked else Side.CLIENT)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_frames_are_those_of_the_standard(size, masked):
    message, reader = bytes(n % 251 for n in range(size)), reader_of(masked)
    reader.receive_data(frame_of(message, masked=masked))
    assert reader.events_received() == [Frame(Opcode.BINARY, message)]
    found = Bypass(masked=masked).message_in(Frame(Opcode.BINARY, message).serialize(mask=masked))
    assert found == (message if size < 65536 else None)


# Each message looks like a frame itself, so that a read which starts inside one could mislead.
@given(st.lists(st.tuples(st.sampled_from(SIZES[:5]), st.booleans(), st.integers(0, 4))))
def test_no_cut_of_the_stream_changes_its_messages(plan):
    expected, reads = [], []
    for size, fragmented, cut in plan:
        expected.append(message := frame_of(bytes(size), masked=False))
        frames = [Frame(Opcode.BINARY, message, fin=not fragmented)]
        frames += [Frame(Opcode.PING, b""), Frame(Opcode.CONT, b"")] * fragmented
        for data in (frame.serialize(mask=False) for frame in frames):
            reads += filter(None, [data[:cut], data[cut:]])
    reader, bypass, found = reader_of(False), Bypass(masked=False), []
    for data in reads:
        if (message := bypass.message_in(data)) is not None:
            found.append(message)
            continue
        reader.receive_data(data)
        bypass.note_fed(len(data))
        bypass.note_parsed(events := reader.events_received())
        found += [frame.data for frame in events if frame.opcode is Opcode.BINARY]
    assert found == expected
    assert bypass.message_in(frame_of(b"last", masked=False)) == b"last"
