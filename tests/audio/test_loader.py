from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import soundfile as sf
import soxr
import torch
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import ColReader, RandomSplitter, parent_label
from fastai.interpret import ClassificationInterpretation
from fastai.metrics import accuracy

from fastai_varlen.all import (
    AudioFileError,
    ChannelMask,
    GroupSplitter,
    MelSpec,
    PadBatch,
    RepeatPad,
    SeqNormalize,
    TimeCrop,
    TimeMask,
    TimeStretch,
    WindowBlock,
    WindowDataLoaders,
    audio_windows,
    check_loader,
    get_audio_files,
    predict_recordings,
    read_audio,
    seq_learner,
)
from tests.audio.sounds import (
    FORMATS,
    SPEC,
    SR,
    bird_dls,
    birds,
    chirp,
    claim,
    cut_off,
    in_order,
    inputs,
    ramp,
    tone,
    write,
)
from tests.toys import quiet

ALL_TRAIN = {"spec": None, "valid_pct": 0, "drop_last": False}


def first_samples(dl):
    return inputs(dl)[:, 0, 0].long().tolist()


@pytest.mark.parametrize("cache", [None, "memory"])
@pytest.mark.parametrize("sr", [44_100, 32_000])
def test_shuffled_windows_are_slices_of_a_full_decode_in_every_format(sr, cache):
    wholes = {}
    for suffix in FORMATS:
        path = write(f"chirps/a.{suffix}", np.stack([chirp(6.4, 44_100), tone(99, 6.4, 44_100)], 1), 44_100)
        wholes[path] = np.pad(soxr.resample(sf.read(path)[0].mean(1), 44_100, sr), (0, sr))
    dl = bird_dls("chirps", secs=0.5, hop_secs=0.3, sr=sr, cache=cache, **ALL_TRAIN).train
    windows = dl.items.iloc[dl.get_idxs()]
    for x, window in zip(inputs(dl), windows.itertuples(), strict=True):
        first = round(window.start_secs * sr)
        np.testing.assert_allclose(x[0], wholes[window.path][first : first + sr // 2], atol=1e-5)


def test_a_dirty_corpus_keeps_its_pitch_and_names_the_bad_file():
    write("dirty/a/mono.wav", tone(440, 1, 16_000), 16_000)
    write("dirty/b/Stéréo take.FLAC", np.stack([tone(440, 1, 48_000)] * 2, 1), 48_000)
    Path("dirty/a/empty.wav").touch()
    Path("dirty/a/._mono.wav").write_text("resource fork")
    with pytest.warns(UserWarning, match="empty.wav"):
        dls = bird_dls("dirty", sr=32_000, **ALL_TRAIN)
    x = inputs(dls.train)
    assert x.shape == (2, 1, 32_000) and torch.fft.rfft(x).abs().argmax(-1).tolist() == [[440], [440]]
    assert dls.skipped == {Path("dirty/a/empty.wav"): "it is empty"}
    with pytest.raises(AudioFileError, match="empty.wav"):
        bird_dls("dirty", on_error="raise")


def test_a_header_that_overstates_gives_no_silent_windows():
    claim(write("liars/a.flac", np.full(900, 0.5), 100), 1500)
    with pytest.warns(UserWarning, match="a.flac: 9 s"):
        (((x, lens), _),) = bird_dls("liars", secs=4, hop_secs=4, with_lens=True, shuffle=False, **ALL_TRAIN).train
    assert lens.tolist() == (x * 2).sum((1, 2)).tolist() == [400, 400, 100]


def test_a_flac_that_is_damaged_further_in_is_refused_or_verified():
    data = bytearray((path := write("one/a.flac", chirp(20))).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)
    path.write_bytes(data)
    with pytest.raises(AudioFileError, match="a.flac.*verify=True"):
        in_order(bird_dls("one", **ALL_TRAIN).train)
    with pytest.warns(UserWarning, match="a.flac"):
        assert in_order(bird_dls("one", verify=True, **ALL_TRAIN).train).std((1, 2)).min() > 0.1


@pytest.mark.parametrize("suffix", ["flac", "ogg", "mp3"])
@pytest.mark.filterwarnings("ignore:.*(ends|end) before")
def test_a_cut_off_download_keeps_every_window_that_it_holds(suffix):
    path = write(f"cut/a.{suffix}", chirp(12))
    whole = inputs(bird_dls("cut", bs=1, shuffle=False, **ALL_TRAIN).train)
    cut_off(path, 0.7)
    dl = bird_dls("cut", bs=1, shuffle=False, with_lens=True, **ALL_TRAIN).train
    rows = [x.unpad()[0] for x, _ in dl]
    assert sum(row.shape[1] == SR for row in rows) >= 10
    assert all(np.allclose(row, expected[:, : row.shape[1]], atol=1e-6) for row, expected in zip(rows, whole))


def test_a_file_that_vanishes_is_named_or_raises(workers):
    lenient, strict = (bird_dls(on_error=choice, num_workers=workers, **ALL_TRAIN) for choice in ("skip", None))
    Path("birds/low/4.flac").unlink()
    with pytest.warns(UserWarning, match="4.flac: there is no such file"):
        silent = in_order(lenient.train).abs().amax((1, 2)) == 0
    assert silent.tolist() == (lenient.train.items.path == Path("birds/low/4.flac")).tolist()
    with pytest.raises(AudioFileError, match="4.flac"):
        list(strict.train)


@pytest.mark.parametrize("where", ["spec", "item_tfms", "batch_tfms"])
def test_spectrograms_and_their_lengths_are_the_same_wherever_the_spec_is(where):
    write("one/a.wav", chirp(1.25), subtype="FLOAT")
    dls = bird_dls("one", with_lens=True, shuffle=False, **{**ALL_TRAIN, where: SPEC})
    x, lens = dls.one_batch()[0]
    expected = SPEC(np.pad(chirp(1.25), (0, 2000))[None, 4000:])
    assert x.shape == (2, 1, 16, 61) and lens.tolist() == [61, 45]
    np.testing.assert_allclose(x[1, ..., :45], expected[..., :45], atol=1e-3)
    dls.show_batch(max_n=1)
    assert (plt.gca().get_xlabel(), plt.gca().get_ylabel(), plt.gca().get_title()) == ("seconds", "kHz", "one")


@pytest.mark.parametrize("repeat", [{"fill": "repeat"}, {"pad": RepeatPad()}], ids=["fill", "pad"])
def test_short_files_repeat_on_request(repeat):
    ramp("one/a.wav", 3)
    x, lens = bird_dls("one", secs=0.07, with_lens=True, **repeat, **ALL_TRAIN).one_batch()[0]
    assert x.tolist() == [[[1, 2, 3, 1, 2, 3, 1]]] and lens.tolist() == [7]
    with pytest.raises(ValueError, match="`pad`"):
        bird_dls("one", pad=PadBatch(side="left"))


def test_no_recording_or_site_is_in_two_sets_and_the_seed_fixes_them():
    folder = birds(secs=[2.5] * 20)

    def sets(key=str, **kwargs):
        dls = bird_dls(folder, valid_pct=0.15, test_pct=0.15, **kwargs)
        assert dls.test is dls[2] and all(len(dl.items) == 4 * dl.items.path.nunique() for dl in dls.loaders)
        return [{key(path) for path in dl.items.path} for dl in dls.loaders]

    def site(path):
        return int(path.stem) // 2

    assert [Counter(map(parent_label, one)) for one in sets()] == [{"high": n, "low": n} for n in (14, 3, 3)]
    assert sets() == sets() != sets(seed=1) and len(set.union(*sets())) == 40
    sites = sets(site, group_func=site)
    assert sum(map(len, sites)) == 10 and all(sites)


def test_an_epoch_shuffles_all_windows_across_files():
    dl = bird_dls(valid_pct=0, drop_last=False, bs=8).train
    first = dl.get_idxs()
    assert len(dl) == len(list(dl)) == 5 and sorted(first) == list(range(38)) and dl.get_idxs() != first
    assert dl.items.path.iloc[first[:8]].nunique() > 3


def test_random_offsets_move_training_windows_within_the_file_and_repeat_with_workers():
    ramp("ramps/a.wav", 1000), ramp("ramps/b.wav", 1000)
    dls = bird_dls("ramps", secs=2, spec=None, valid_pct=0.5, random_offsets=True, shuffle=False)
    grid, epochs = np.arange(9) * 100 + 1, np.array([first_samples(dls.train) for _ in range(20)])
    assert first_samples(dls.valid) == grid.tolist()
    assert (epochs - grid).min() < -40 and 40 < (epochs - grid).max() <= abs(epochs - grid).max() <= 50
    assert epochs.min() >= 1 and epochs.max() <= 801 and (inputs(dls.train).diff() == 1).all()
    for kwargs in ({"num_workers": 2}, {"cache": "memory"}):
        assert first_samples(dls.train.new(epoch=3, **kwargs)) == epochs[3].tolist()


def test_a_cap_limits_each_file_and_its_windows_take_turns():
    dls = bird_dls(birds(secs=(1, 6.5)), max_per_file=3, **ALL_TRAIN)
    epochs = [dls.train.new(epoch=epoch).get_idxs() for epoch in range(4)]
    assert all(sorted(Counter(dls.train.items.path.iloc[idxs]).values()) == [1, 1, 3, 3] for idxs in epochs)
    assert set().union(*epochs) == set(range(26)) and len(dls.train) == len(list(dls.train)) == 2
    assert len(in_order(dls.train)) == 26


def test_balance_evens_out_the_classes_in_training_only():
    write("skew/rare/a.wav", tone(500, 1.5)), write("skew/common/a.wav", tone(900, 9.5))
    dls = bird_dls("skew", balance=True, **ALL_TRAIN)
    assert torch.cat([y for _, y in dls.train]).bincount().tolist() == [10, 10]
    assert torch.cat([y for _, y in dls.train.new(shuffle=False)]).bincount().tolist() == [18, 2]


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"random_offsets": True, "max_per_file": 4, "balance": True, "cache": "cache", "with_lens": True},
        {"cache": "memory", "batch_tfms": [TimeMask(), ChannelMask(), SeqNormalize()]},
    ],
)
def test_the_loaders_keep_fastais_contract(kwargs):
    dls = bird_dls(**kwargs)
    check_loader(dls.train, max_batches=3)
    check_loader(dls.valid, num_workers=0)


def test_normalising_uses_training_statistics_and_scales_the_fill_too():
    dls, raw = bird_dls(batch_tfms=SeqNormalize(), with_lens=True), bird_dls()
    mean, std = dls.train.after_batch[0].stats[0]
    steps = torch.cat([row for x, _ in dls.train.new(shuffle=False, drop_last=False) for row in x.unpad()], -1)
    assert steps.mean(-1).abs().max() < 1e-3 and (steps.std(-1) - 1).abs().max() < 1e-2
    assert np.allclose(torch.cat([x.data for x, _ in dls.valid]), (inputs(raw.valid) - mean) / std, atol=1e-4)


def test_seq_learner_trains_and_everything_else_works(workers):
    dls = bird_dls(num_workers=workers, random_offsets=True, batch_tfms=[TimeMask(), ChannelMask()], bs=8)
    learn = quiet(seq_learner(dls, metrics=accuracy))
    learn.fit_one_cycle(3, 0.01, cbs=MixUp())
    preds, targets = learn.get_preds()
    assert [dls.vocab[at] for at in preds.argmax(1)] == dls.valid.items.label.tolist()
    assert torch.allclose(learn.predict(dls.valid.items.iloc[-1])[2], preds[-1], atol=1e-5)
    if workers:
        return
    assert learn.tta(n=2)[0].shape == preds.shape and "Total params" in learn.summary()
    interp = ClassificationInterpretation.from_learner(learn)
    assert torch.allclose(interp[[3, 0]][1], preds[[3, 0]], atol=1e-5)
    interp.plot_top_losses(2)
    learn.show_results(max_n=2)
    assert plt.gca().get_ylabel() == "kHz"
    medley = write("medley.wav", np.concatenate([read_audio(f"birds/{one}.flac")[0] for one in ("low/1", "high/4")]))
    label, _, scores = learn.predict(medley)
    assert label == "high" and learn.predict("birds/low/0.flac")[0] == "low"
    np.testing.assert_allclose(scores, predict_recordings(learn, medley)[["high", "low"]].iloc[0], atol=1e-6)


def test_vision_learner_trains_on_resized_windows():
    from fastai.vision.learner import vision_learner
    from fastai.vision.models import resnet18

    dls = bird_dls(spec=MelSpec(SR, size=(32, 32)), batch_tfms=SeqNormalize(), bs=8)
    learn = quiet(vision_learner(dls, resnet18, n_in=1, pretrained=False))
    before = learn.model[0][0].weight.clone()
    learn.fit(1)
    assert dls.one_batch()[0].shape == (8, 1, 32, 32) and not torch.equal(before, learn.model[0][0].weight)
    assert np.allclose(predict_recordings(learn, "birds")[["high", "low"]].sum(axis=1), [1] * 10)
    dls.show_batch(max_n=1)
    assert plt.gca().get_xlim() == (0, 1)


def window_label(window):
    return parent_label(window.path)


@pytest.mark.parametrize("source", ["files", "table", "windows"])
def test_a_datablock_takes_files_a_table_of_files_or_a_table_of_windows(source):
    files = get_audio_files(birds())
    table = pd.DataFrame({"name": files.map(str), "bird": files.map(parent_label)})
    items, getters = {
        "files": (files, {"get_y": parent_label}),
        "table": (table, {"get_x": ColReader("name"), "get_y": ColReader("bird")}),
        "windows": (audio_windows(files, 1), {"get_y": window_label, "splitter": GroupSplitter("path", seed=0)}),
    }[source]
    dblock = DataBlock((WindowBlock(1, spec=SPEC), CategoryBlock), **{"splitter": RandomSplitter(seed=0), **getters})
    dls = dblock.dataloaders(items, bs=4, balance=True)
    assert not set(dls.train.items.path) & set(dls.valid.items.path) and dls.train.n + dls.valid.n == 38
    assert all((x[:, 0, :, 0].argmax(1) < 8).tolist() == y.bool().tolist() for dl in dls.loaders for x, y in dl)
    assert np.array_equal(dls.valid_ds[1][0], inputs(dls.valid)[1])
    check_loader(dls.train, max_batches=2, num_workers=0)
    learn = quiet(seq_learner(dls))
    _, preds, targets, *_ = ClassificationInterpretation.from_learner(learn)[[2, 0]]
    assert torch.allclose(preds, learn.get_preds()[0][[2, 0]], atol=1e-5)
    assert dls.test_dl(files[-1:]).n == 8 and len(predict_recordings(learn, files, agg=None)) == 38
    labelled = dls.test_dl(items[-1:], with_labels=True)
    assert set(labelled.one_batch()[1].tolist()) == {1}


@pytest.mark.parametrize("content, on_error", [("", None), ("not audio", "skip")])
def test_a_datablock_skips_a_bad_first_file_and_takes_the_rate_of_the_rest(content, on_error):
    Path(birds(), "high/!.wav").write_text(content)
    dblock = DataBlock(
        (WindowBlock(1, on_error=on_error), CategoryBlock),
        get_items=get_audio_files,
        get_y=parent_label,
        splitter=lambda _: ([0, 1, 6], [2]),
    )
    with pytest.warns(UserWarning, match="!.wav"):
        x, y = dblock.dataloaders("birds", shuffle=False).one_batch()
    assert x.shape == (2, 1, SR) and y.tolist() == [0, 1]


def test_the_default_splitter_keeps_the_windows_of_a_recording_together():
    windows = audio_windows(birds(), 1)
    dls = DataBlock((WindowBlock(1), CategoryBlock), get_y=window_label).dataloaders(windows, bs=4)
    assert not set(dls.train.items.path) & set(dls.valid.items.path) and dls.valid.n and dls.train.n + dls.valid.n == 38
    for dl in dls.loaders:
        assert [dls.vocab[y] for y in dl.batch_of(range(dl.n))[1]] == list(map(parent_label, dl.items.path))


def test_mismatched_windows_and_unknown_arguments_are_refused():
    windows = audio_windows(birds(), 1)
    with pytest.raises(ValueError, match="same `secs`"):
        bird_dls(secs=0.25).test_dl(windows).one_batch()
    with pytest.raises(TypeError, match="Did you mean `balance`"):
        bird_dls(balanced=True)
    Path("nothing").mkdir()
    with pytest.raises(ValueError, match="no WAV"):
        WindowDataLoaders.from_folder("nothing")


@pytest.mark.parametrize("option", [{"balance": True}, {"max_per_file": 2}], ids=str)
def test_tta_scores_every_window_whatever_training_draws(option):
    learn = seq_learner(bird_dls(**option))
    torch.testing.assert_close(learn.tta(ds_idx=0, n=1, beta=0.0)[0], learn.get_preds(ds_idx=0)[0])
    test = learn.dls.test_dl(get_audio_files("birds")[:3])
    torch.testing.assert_close(learn.tta(dl=test, n=1)[0], learn.get_preds(dl=test)[0])


@pytest.mark.parametrize(
    "tfm", [TimeCrop(0.5), TimeCrop(1.0, max_len=30), TimeStretch()], ids=["crop", "cap", "stretch"]
)
def test_a_short_windows_fill_is_never_augmented_into_real_steps(tfm):
    table = pd.DataFrame({"path": [ramp("a.wav", 20), ramp("b.wav", 100)], "label": ["a", "b"]})
    dls = WindowDataLoaders.from_df(table, secs=1, valid_pct=0, seed=0, with_lens=True, item_tfms=tfm)
    for _ in range(5):
        ((x, _),) = dls.train
        assert all(real.all() for real in x.unpad()) and x.lens.min() <= 25


def test_test_labels_need_a_table():
    dls = bird_dls(birds(secs=(1, 1, 1)))
    with pytest.raises(ValueError, match="`label` column"):
        dls.test_dl(["0.wav"], with_labels=True)
