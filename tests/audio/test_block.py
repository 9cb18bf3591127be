from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import FuncSplitter, parent_label
from fastai.learner import load_learner

from fastai_varlen.all import (
    AudioBlock,
    AudioFileError,
    MelSpec,
    check_loader,
    get_audio_files,
    read_audio,
    seq_learner,
)
from fastai_varlen.audio.decode import Decoder
from tests.audio.sounds import FORMATS, SPEC, SR, birds, tone, write
from tests.toys import quiet


def whole_dls(folder, block, batch_tfms=None, item_tfms=None, **kwargs):
    splitter = FuncSplitter(lambda path: path.stem == "2")
    tfms = {"item_tfms": item_tfms, "batch_tfms": batch_tfms}
    dblock = DataBlock((block, CategoryBlock), get_items=get_audio_files, get_y=parent_label, splitter=splitter, **tfms)
    return dblock.dataloaders(folder, **{"seed": 0, **({} if "budget" in kwargs else {"bs": 4}), **kwargs})


@pytest.mark.parametrize("spec", [None, SPEC])
def test_lengths_are_exact_in_every_format_and_rate_and_come_from_headers(spec, monkeypatch):
    rng, decoded, blocks = np.random.default_rng(0), set(), Decoder.blocks
    for at, sr in enumerate([8000, 16_000, 22_050, 44_100, 48_000]):
        for suffix in FORMATS:
            write(f"mixed/{suffix}/{at}.{suffix}", tone(440, 1, sr)[: rng.integers(50, 3000) * 2 + 1], sr)
    monkeypatch.setattr(Decoder, "blocks", lambda self, *args: decoded.add(self.path) or blocks(self, *args))
    dls = whole_dls("mixed", AudioBlock(SR, spec=spec))
    assert len({path for path in decoded if not path.endswith("flac")}) <= 2  # fastai tries the first item of each set
    for dl in dls.loaders:
        assert dl.lens.tolist() == [x.shape[-1] for x, _ in dl.dataset]


def test_without_a_rate_mixed_files_take_the_highest():
    write(birds() / "low/bat.wav", tone(12_000, 1, 48_000), 48_000)
    (x,) = whole_dls("birds", AudioBlock()).test_dl(["birds/low/bat.wav"]).one_batch()
    assert torch.fft.rfft(x).abs().argmax() == 12_000


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", ["high/!first.wav", "low/2.wav"])
@pytest.mark.parametrize("no_bytes", [False, True])
def test_an_empty_file_is_skipped_with_one_warning_and_labels_stay_in_step(name, no_bytes, cache):
    empty = write(birds() / name, np.zeros(0))
    if no_bytes:
        empty.write_bytes(b"")
    with pytest.warns(UserWarning, match=name) as warned:
        dls = whole_dls("birds", AudioBlock(spec=SPEC, cache=cache))
        batches = [batch for dl in dls.loaders for batch in dl.new(shuffle=False)]
    assert len(warned) == 1 and (len(dls.train_ds), len(dls.valid_ds)) == (8, 2)
    assert all((x[..., 0].argmax(1) < 8).tolist() == y.bool().tolist() for x, y in batches)
    with pytest.raises(ValueError, match=f"nothing to predict.*{name}"):
        dls.test_dl([empty])


def test_an_unreadable_file_is_named_before_training():
    (birds() / "low/junk.mp3").write_text("not audio")
    with pytest.raises(AudioFileError, match="junk.mp3"):
        whole_dls("birds", AudioBlock(spec=SPEC))


@pytest.mark.parametrize("where", ["spec", "item_tfms", "batch_tfms"])
def test_a_budget_counts_frames_and_plots_know_their_axes_wherever_the_spec_is(where):
    block, tfms = (AudioBlock(spec=SPEC), {}) if where == "spec" else (AudioBlock(), {where: SPEC})
    dls = whole_dls(birds(), block, budget=400, **tfms)
    sizes = [len(x) * x.shape[-1] for x, _ in dls.train]
    assert 300 < max(sizes) <= 400
    dls.valid.show_batch(max_n=1)
    ax = plt.gca()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("seconds", "kHz")
    assert ax.get_xlim()[1] == pytest.approx(2, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*mel bands fall between")
def test_a_spec_at_another_rate_is_refused():
    with pytest.raises(ValueError, match="contradicts"):
        AudioBlock(16_000, spec=SPEC)
    with pytest.raises(ValueError, match="at 8000 Hz"):
        whole_dls(birds(), AudioBlock(), batch_tfms=MelSpec(32_000))


def test_it_trains_and_an_export_predicts_from_a_path_or_a_string(workers):
    dls = whole_dls(birds(), AudioBlock(spec=SPEC), num_workers=workers)
    learn = quiet(seq_learner(dls))
    learn.fit(4, 0.01)
    learn.export("learner.pkl")
    loaded, preds = load_learner("learner.pkl"), learn.get_preds()[0]
    for path, label, expected in (("birds/high/2.flac", "high", preds[0]), (Path("birds/low/2.flac"), "low", preds[1])):
        assert loaded.predict(path)[0] == label and torch.allclose(loaded.predict(path)[2], expected, atol=1e-5)


def test_the_loader_keeps_the_contract_and_decoded_audio_can_be_played():
    dls = whole_dls(birds(), AudioBlock(cache=True), with_lens=True)
    check_loader(dls.train)
    audio = dls.valid.decode_batch(dls.valid.one_batch())[0][0]
    assert audio.play().data == read_audio("birds/high/2.flac").play().data
