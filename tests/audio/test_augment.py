import os
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import parent_label
from fastai.learner import load_learner
from fasttransform import Transform

from fastai_varlen.all import (
    AddNoise,
    AudioBlock,
    AudioFileError,
    Gain,
    MixBackground,
    SeqNormalize,
    SeqTargetBlock,
    TensorAudio,
    TensorMel,
    TimeShift,
    WindowCache,
    check_loader,
    get_audio_files,
    predict_recordings,
    seq_learner,
)
from fastai_varlen.audio import blocks as source
from tests.audio.sounds import SPEC, SR, bird_dls, birds, chirp, in_order, inputs, tone, write
from tests.audio.test_block import whole_dls
from tests.toys import quiet

ALL_TRAIN = {"valid_pct": 0, "drop_last": False}


class Quieter(Transform):
    def encodes(self, x: TensorAudio):
        return x / 10


def quieter(x: TensorAudio):
    return x / 10


def all_four():
    return [Gain(6), TimeShift(0.1), AddNoise((10, 30)), MixBackground(write("wind.wav", chirp(3, 11_025), 11_025))]


def make(kind, spec=SPEC, cache=None, **kwargs):
    if kind == "windows":
        return bird_dls("birds", spec=spec, cache=cache, **kwargs)
    return whole_dls("birds", AudioBlock(spec=spec, cache=bool(cache)), **kwargs)


def items(dl, **kwargs):
    """Each item of one pass without its padding, in the order of the dataset."""
    dl = dl.new(shuffle=False, drop_last=False, with_lens=True, **kwargs)
    order, found = dl.get_idxs(), [row.as_subclass(torch.Tensor) for x, _ in dl for row in x.unpad()]
    return [found[at] for at in np.argsort(order)]


def assert_same(these, those, atol=1e-3):
    for one, other in zip(these, those, strict=True):
        np.testing.assert_allclose(one, other, atol=atol)


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("kind", ["windows", "clips"])
@pytest.mark.parametrize("where, tfm", [("item_tfms", Quieter()), ("item_tfms", quieter), ("batch_tfms", Quieter())])
def test_a_users_transform_of_waveforms_runs_before_the_spectrogram(kind, cache, where, tfm):
    birds(secs=(0.6, 1.2, 1))
    plain, dls = make(kind), make(kind, cache=cache, **{where: tfm})
    for at in range(2):
        assert_same(items(dls[at]), [mel - 20 for mel in items(plain[at])], atol=0.02)
    assert isinstance(dls.one_batch()[0], TensorMel)


@pytest.mark.parametrize("kind", ["windows", "clips"])
def test_a_transform_that_is_added_later_runs_too_and_one_of_any_tensor_still_sees_the_spectrogram(kind):
    birds(secs=(1, 1, 1))
    dls = make(kind, cache="memory", item_tfms=lambda x: x + 1 if x.ndim else x)
    before = inputs(dls.valid)
    np.testing.assert_allclose(before, inputs(make(kind).valid) + 1, atol=1e-4)
    dls.add_tfms([Quieter()], "after_item")
    np.testing.assert_allclose(inputs(dls.valid), before - 20, atol=0.02)


@pytest.mark.parametrize("kind", ["windows", "clips"])
def test_draws_depend_on_the_epoch_and_on_nothing_about_the_loader(kind):
    birds(secs=(0.6, 1.2, 1))
    dls = make(kind, item_tfms=all_four())
    first = items(dls.train, epoch=0)
    assert not any(torch.equal(*pair) for pair in zip(first, items(dls.train, epoch=1)))
    assert_same(items(dls.valid), items(make(kind).valid), atol=0)
    assert_same(first, items(dls.train, epoch=0, bs=1, num_workers=2))
    assert_same(first, items(make(kind, cache="memory", item_tfms=all_four()).train, epoch=0))
    waves = items(make(kind, None, item_tfms=all_four()).train, epoch=0)
    assert_same(waves, items(make(kind, None, batch_tfms=all_four()).train, epoch=0), atol=1e-6)
    assert_same([mel.squeeze(0) for mel in first], [SPEC(wave[0]) for wave in waves], atol=0.01)


@pytest.mark.parametrize("name", ["noise", "background"])
def test_the_ratio_is_that_of_the_real_audio_and_the_fill_stays_silent(name):
    write("one/a.wav", clean := tone(500, 0.25), subtype="FLOAT")
    tfm = AddNoise(10) if name == "noise" else MixBackground(write("rain.ogg", chirp(0.1, 22_050), 22_050), 10)
    (x,) = inputs(bird_dls("one", spec=None, item_tfms=tfm, **ALL_TRAIN).train)[0].numpy()
    assert 10 * np.log10(np.mean(clean**2) / np.mean((x[:2000] - clean) ** 2)) == pytest.approx(10, abs=0.01)
    assert not x[2000:].any()


def test_chance_ranges_and_silence():
    x = TensorAudio(torch.ones(1, 10), sr=SR)
    gains = np.array([20 * Gain(6, p=0.5)(x, split_idx=0)[0, 0].log10().item() for _ in range(200)])
    assert 70 < (gains == 0).sum() < 130 and -6 <= gains.min() < -5 and 5 < gains.max() <= 6 and (x == 1).all()
    assert not AddNoise()(x * 0, split_idx=0).any()
    assert torch.equal(MixBackground(write("none.wav", np.zeros(99)))(x, split_idx=0), x)


def test_mistakes_are_refused():
    for wrong in (lambda: AddNoise((30, 5)), lambda: Gain("6"), lambda: TimeShift(-1), lambda: Gain(p=2)):
        with pytest.raises(ValueError, match="`(snr_db|db|max_secs|p)`"):
            wrong()
    with pytest.raises(ValueError, match="no usable background"):
        MixBackground([])
    with pytest.raises(ValueError, match="before `MelSpec`"):
        bird_dls(birds(secs=(1, 1, 1)), spec=None, item_tfms=[SPEC, AddNoise()]).one_batch()
    blocks = (AudioBlock(spec=SPEC), SeqTargetBlock(aligned=False))
    with pytest.raises(ValueError, match="transcript"):
        spoken = DataBlock(blocks, get_y=lambda path: list(parent_label(path)), item_tfms=TimeShift())
        spoken.dataloaders(get_audio_files("birds"), bs=2).one_batch()


def test_a_cache_holds_audio_for_training_and_decodes_nothing_again(monkeypatch):
    dls = bird_dls(birds(secs=(1, 1.5, 2)), cache="cache", item_tfms=AddNoise(), batch_tfms=SeqNormalize(), **ALL_TRAIN)
    first = in_order(dls.train, epoch=0)
    monkeypatch.setattr(source, "open_audio", None)
    assert not torch.equal(first, in_order(dls.train, epoch=1)) and len(list(Path("cache").glob("*.windows"))) == 6


def test_training_keeps_the_contract_and_an_export_needs_no_backgrounds():
    dls = bird_dls(birds(secs=(1, 1.5, 2)), item_tfms=[*all_four(), Quieter()])
    check_loader(dls.train, max_batches=2, num_workers=0)
    learn = quiet(seq_learner(dls))
    learn.fit(1)
    learn.export()
    expected = predict_recordings(learn, "birds/low/2.flac").low
    os.remove("wind.wav")
    assert predict_recordings(load_learner("birds/export.pkl"), "birds/low/2.flac").low.tolist() == expected.tolist()


@pytest.mark.parametrize("cache", [None, "cache"])
def test_levels_and_channels_of_windows(cache, workers):
    loud_then_soft = np.concatenate([tone(500, 1), tone(500, 1, amplitude=0.05)])
    for name, gain in (("a", 1), ("b", 0.01), ("c", 0.5)):
        write(f"one/{name}.wav", gain * np.stack([loud_then_soft, -loud_then_soft], 1), subtype="FLOAT")
    settings = {"spec": None, "hop_secs": 1, "cache": cache, "num_workers": workers, **ALL_TRAIN}
    with pytest.raises(AudioFileError, match="opposite phase.*channel=0"):
        bird_dls("one", **settings)
    x = in_order(bird_dls("one", channel=0, level_db=-20, **settings).train)
    np.testing.assert_allclose(x.std((1, 2)), [0.1407, 0.01407] * 3, rtol=1e-3)
    assert torch.equal(in_order(bird_dls("one", channel=1, level_db=-20, **settings).train), -x)


def test_levels_and_channels_of_clips():
    for at, gain in enumerate((1, 0.01, 0.1)):
        write(f"one/a/{at}.wav", gain * np.stack([tone(500, 1), -tone(500, 1)], 1), subtype="FLOAT")
    with pytest.raises(AudioFileError, match="opposite phase.*channel=0"):
        whole_dls("one", AudioBlock())
    dl = whole_dls("one", AudioBlock(channel=0, level_db=-20)).train
    assert np.allclose(in_order(dl).std((1, 2)), 0.1, rtol=1e-3)
    with pytest.raises(ValueError, match="no `channel=2`"):
        DataBlock((AudioBlock(channel=2), CategoryBlock), get_y=parent_label).dataloaders(get_audio_files("one"))


def test_a_capped_cache_lists_its_folder_once_however_many_files_it_takes(monkeypatch):
    birds(secs=[0.1] * 20)
    listdir, listed = os.listdir, []
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    with pytest.warns(UserWarning, match="reached its 0.1 MB"):
        bird_dls("birds", cache=(cache := WindowCache("cache", max_mb=0.1)), **ALL_TRAIN).train.fill_cache()
    assert listed.count(cache.folder) == 1 and 0.096 < cache.size_mb <= 0.1


def test_windows_of_absurd_length_are_refused_at_once():
    for secs in (1e9, 1e5):
        with pytest.raises(ValueError, match="secs"):
            bird_dls(birds(secs=(1, 1, 1)), secs=secs)
