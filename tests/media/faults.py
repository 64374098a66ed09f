"""What happens to real videos."""

import av


def lose_frames(path, first, last):
    """Zeroes the file from one stored frame up to another, as a bad memory card does."""
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux(video=0)]
    content = bytearray(path.read_bytes())
    content[places[first] : places[last]] = bytes(places[last] - places[first])
    path.write_bytes(content)
    return path
