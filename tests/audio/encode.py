"""Compressed recordings for tests, written with PyAV."""

from pathlib import Path

import av
import numpy as np

RECORDINGS = sorted((Path(__file__).parent / "recordings").iterdir())


def encode(path, samples, sr, codec, container=None, muxer=None, start=0, **options):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    samples = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(f"file:{path}", "w", container, container_options=muxer) as out:
        stream = out.add_stream(codec, sr, options, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = sr, start
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def plain_decode(path):
    """What FFmpeg gives by itself, from start to end."""
    with av.open(str(path)) as container:
        as_floats = av.AudioResampler("fltp")
        frames = [one for frame in container.decode(audio=0) for one in as_floats.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1)


def join(path, *parts):
    Path(path).write_bytes(b"".join(part if isinstance(part, bytes) else Path(part).read_bytes() for part in parts))
    return Path(path)
