"""What an MPEG-TS file's bytes tell, and FFmpeg does not: it reads on past lost units."""

_SYNC_BYTE = 0x47
_PADDING = 0x1FFF  # the highest id of a stream
_UNITS = (0, 188), (4, 192), (0, 204)  # the place of the sync byte in a unit, and its size


def lacks_units(units: bytes, may_be_joined: bool) -> bool:
    """Each unit starts with a sync byte, and those of a stream are counted modulo 16.

    A join breaks the count too. It goes on with a key frame, which `may_be_joined` stands for.
    """
    for first, size in _UNITS:
        heads = [units[n : n + 4] for n in range(first, len(units) - 3, size)]
        if all(head[0] == _SYNC_BYTE for head in heads):
            return _skips_a_count(heads) and not may_be_joined
    return True


def _skips_a_count(heads: list[bytes]) -> bool:
    counts: dict[int, int] = {}
    for head in heads:
        stream = int.from_bytes(head[1:3], 'big') & _PADDING
        if stream != _PADDING and (head[3] - counts.get(stream, head[3])) % 16 > 1:
            return True
        counts[stream] = head[3]
    return False
