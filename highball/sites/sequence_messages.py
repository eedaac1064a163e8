"""Training sequences as they travel: from the host to a site, and on to the other stages of a chained pipeline."""

import numpy as np

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import require
from highball.data.packing import Packed
from highball.sites.ranges import RangeSet


def encode_sequences(sequences: Packed, numbers: RangeSet) -> pb.Sequences:
    dtype = "<u2" if sequences.tokens.max() < 1 << 16 else "<u4"
    bits = b"" if sequences.counted.all() else np.packbits(sequences.counted).tobytes()
    return pb.Sequences(ranges=numbers.edges, tokens=sequences.tokens.astype(dtype).tobytes(), counted=bits)


def decode_sequences(message: pb.Sequences, count: int, seq_length: int, vocabulary: int) -> Packed:
    """Check that a message holds `count` valid sequences, and return them."""
    size = count * seq_length
    require(size and len(message.tokens) in (2 * size, 4 * size), "number of tokens")
    require(len(message.counted) in (0, (size + 7) // 8), "loss mask")
    tokens = np.frombuffer(message.tokens, f"<u{len(message.tokens) // size}")
    require(tokens.max() < vocabulary, "token")
    bits = np.frombuffer(message.counted, np.uint8)
    counted = np.unpackbits(bits, count=size).astype(np.bool_) if len(bits) else np.ones(size, np.bool_)
    return Packed(tokens.astype(np.int32).reshape(count, -1), counted.reshape(count, -1))
