from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import soundfile

from fastai_varlen import demo
from fastai_varlen.demo import main


def write_tones(folder, pitches):
    rng = np.random.default_rng(0)
    for name, pitch in pitches.items():
        Path(folder, name, "more").mkdir(parents=True)
        for idx, frames in enumerate(rng.lognormal(7.5, 0.7, 30).astype(int)):
            place = "more" if idx % 2 else ""
            soundfile.write(Path(folder, name, place, f"{idx}.wav"), 0.5 * np.sin(np.arange(frames) * pitch), 8000)


def figures(out):
    lines = (line.rsplit(None, 4) for line in out.splitlines() if line.count("%") == 3)
    return {name: [float(value.rstrip("%")) for value in values] for name, *values in lines}


def test_a_folder_of_recordings(capsys):
    write_tones("sounds", {"low": 0.2, "high": 1.5})
    soundfile.write("sounds/low/empty.wav", np.zeros(0), 8000)
    Path("varlen-demo.png").write_text("mine")
    main(["sounds", "--bs", "4"])
    out = capsys.readouterr().out
    packed, random, bucketed, interpolated = figures(out).values()
    assert packed[0] < random[0] and packed[1] == random[1] < bucketed[1] and packed[3] == 100
    assert interpolated[0] == 0 < bucketed[0] < random[0]
    assert "60 recordings in 2 classes" in out and "generated" not in out and out.count("empty.wav") == 1
    assert Path("varlen-demo.png").read_text() == "mine" and plt.imread("varlen-demo-2.png").std() > 0


def test_without_a_folder_it_says_that_the_data_is_generated(capsys, monkeypatch):
    monkeypatch.setattr(demo, "generated_data", partial(demo.generated_data, 100))
    main(["--epochs", "1"])
    out = capsys.readouterr().out
    assert "generated waves" in out and list(figures(out)) == ["packed", "random, padded", "bucketed", "interpolated"]


@pytest.mark.parametrize(
    "args, message",
    [
        (["nowhere"], "nowhere"),
        (["one"], "two or more classes"),
        (["one/low"], "all in subfolders"),
        (["--bs", "0"], "--bs"),
    ],
)
def test_bad_input_ends_with_a_message(args, message, capsys):
    write_tones("one", {"low": 0.2})
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code and message in capsys.readouterr().err
