import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.transforms import Normalize
from fastai.learner import Learner, load_learner
from fastai.metrics import APScoreMulti, F1ScoreMulti, RocAucMulti
from fastai.vision.augment import RandomErasing, Resize, aug_transforms
from fastai.vision.learner import vision_learner
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn

from fastai_varlen.all import (
    AudioDataLoaders,
    ClassMeanAP,
    MacroRocAuc,
    MelSpec,
    RepeatPad,
    SeqNormalize,
    WindowDataLoaders,
    aggregate_windows,
    predict_recordings,
    read_audio,
    seq_learner,
    waveform_model,
)
from tests.audio.sounds import SPEC, SR, bird_dls, birds, chirp, inputs
from tests.toys import quiet

both = pytest.mark.parametrize("kind", ["clips", "windows"])
RANDOM = {"pretrained": False}


def load(kind, **kwargs):
    settings = {"spec": SPEC, "bs": 4, "seed": 0, "valid_pct": 0.5, **kwargs}
    folder = birds(secs=(0.3, 0.8, 1.2, 1.7))
    return AudioDataLoaders.from_folder(folder, **settings) if kind == "clips" else bird_dls(folder, **settings)


def assert_scores_are_each_items_own(learn):
    files = learn.dls.valid.items.path.unique()
    together, alone = (predict_recordings(learn, files, bs=bs)[["high", "low"]] for bs in (8, 1))
    np.testing.assert_allclose(together, alone, atol=1e-4)


def first_inputs(layer):
    """A list that gains the values that `layer` gets."""
    seen = []
    layer.register_forward_pre_hook(lambda _, args: seen.append(torch.cat([x.flatten() for x in args[0].unbind()])))
    return seen


def tiny_cnn(**weights):
    """As `vision_learner` takes an architecture."""
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))


@both
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_a_timm_backbone_takes_scaled_spectrograms_and_its_body_freezes(kind, name):
    pytest.importorskip("timm")
    learn = quiet(seq_learner(load(kind), f"timm/{name}", config=RANDOM))
    body, head = (next(part.parameters()) for part in (learn.model.body, learn.model.head[-1]))
    before = body.clone(), head.clone()
    learn.freeze()
    learn.fit(1)
    assert torch.equal(body, before[0]) and not torch.equal(head, before[1])
    assert_scores_are_each_items_own(learn)
    learn.export()
    scores = [one.predict("birds/low/3.flac")[2] for one in (learn, load_learner("birds/export.pkl"))]
    torch.testing.assert_close(*scores)
    values = torch.cat([x.flatten() for batch, _ in learn.dls.train.new(with_lens=True) for x in batch.unpad()])
    scaled = (values - learn.model.mean) / learn.model.std
    assert abs(scaled.mean()) < 0.1 and abs(scaled.std() - 1) < 0.1


def test_a_backbone_needs_timm_and_spectrograms(monkeypatch):
    with pytest.raises(ValueError, match="spec=MelSpec"):
        seq_learner(load("clips", spec=None), "timm/test_resnet")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        seq_learner(load("clips"), "timm/test_resnet")


@both
@pytest.mark.parametrize("n_in, tfms", [(1, []), (3, []), (3, [SeqNormalize()])], ids=["grey", "colour", "own"])
def test_a_pretrained_vision_learner_never_reads_raw_decibels(kind, n_in, tfms, monkeypatch):
    from fastai.vision.learner import _resnet_meta, model_meta

    monkeypatch.setitem(
        model_meta,
        tiny_cnn,
        _resnet_meta | {"cut": -1, "split": lambda m: [[*one.parameters()] for one in m], "weights": None},
    )
    dls = load(kind, batch_tfms=[type(tfm)() for tfm in tfms])
    learn = quiet(vision_learner(dls, tiny_cnn, n_in=n_in))
    learn.fit(1)
    assert_scores_are_each_items_own(learn)
    learn.show_results(max_n=1)
    x = torch.tensor(chirp(1))[None]
    np.testing.assert_allclose(waveform_model(learn)(x).detach(), predict_recordings(learn, x).iloc[:, 2:], atol=1e-4)
    seen = first_inputs(learn.model[0][0])
    predict_recordings(learn, read_audio("birds/low/2.flac", frames=SR))
    assert abs(seen[-1].mean()) < 1 and 0.3 < seen[-1].std() < 3


def test_fastais_image_transforms_act_or_are_refused():
    raw, scaled = (inputs(load("windows", batch_tfms=tfms).valid) for tfms in (None, Normalize.from_stats(-30, 10)))
    np.testing.assert_allclose(scaled, (raw + 30) / 10, atol=1e-5)
    for tfms in ({"item_tfms": Resize(8)}, {"batch_tfms": RandomErasing()}, {"batch_tfms": aug_transforms()}):
        with pytest.raises(TypeError, match="TimeMask"):
            load("windows", **tfms).one_batch()


@pytest.mark.parametrize("agg", [None, "max"])
def test_the_metrics_take_soft_targets_skip_absent_classes_and_score_recordings(agg):
    files, vocab = sorted(birds(secs=(1, 1.5, 2, 2.5)).rglob("*.flac")), ["owl", "wren", "bat"]
    table = pd.DataFrame({"f": files, "y": ["owl", "wren"] * 4, "also": [["wren"], [], [], []] * 2})
    labels = {"label_col": ["y", "also"], "label_wgts": (1, 0.3), "vocab": vocab[: 3 if agg else 2]}
    dls = WindowDataLoaders.from_df(table, secs=1, spec=SPEC, splits=([0, 1, 2], [3, 4, 5, 6, 7]), bs=3, **labels)
    stock = [] if agg else [RocAucMulti(), APScoreMulti(), F1ScoreMulti(thresh=1e-9)]
    learn = quiet(seq_learner(dls, metrics=[MacroRocAuc(agg=agg), ClassMeanAP(agg=agg), *stock]))
    found, (_, targets) = list(learn.validate())[1:], learn.get_preds()
    scores, is_present = predict_recordings(learn, files[3:], agg=None), targets[:, :2] > 0
    if agg:
        scores, is_present = aggregate_windows(scores, agg), [[0, 1], [1, 1], [0, 1], [1, 0], [0, 1]]
    expected = [metric(is_present, scores[vocab[:2]]) for metric in (roc_auc_score, average_precision_score)]
    assert found[:2] == pytest.approx(expected) and (agg or found[2:4] == pytest.approx(expected))
    assert targets.unique().tolist() == pytest.approx([0, 0.3, 1])


def test_the_metrics_take_class_numbers():
    scores = torch.tensor([[0.7, 0.2, 0.1], [0.4, 0.5, 0.1], [0.5, 0.4, 0.1]])
    assert MacroRocAuc()(scores, torch.tensor([0, 0, 1])) == 0.5


class MeanOfRealFrames(nn.Linear):
    def forward(self, x, mask):
        return super().forward((x.flatten(1, -2) * mask[:, None]).sum(-1) / mask.sum(1, keepdim=True) / 50)


@pytest.mark.parametrize(
    "kind, settings, model",
    [
        ("windows", {"level_db": -25}, None),
        ("windows", {"spec": None, "batch_tfms": [SPEC, SeqNormalize()]}, MeanOfRealFrames(16, 2)),
        ("windows", {"pad": RepeatPad(), "tail": "drop"}, "cnn"),
        ("windows", {"spec": None}, None),
        ("clips", {"batch_tfms": SeqNormalize()}, MeanOfRealFrames(16, 2)),
    ],
)
def test_the_waveform_model_scores_a_recording_of_any_length_as_the_learner_does(kind, settings, model):
    learn = quiet(seq_learner(load(kind, **settings), model))
    for secs in (0.4, 1, 1.8):
        x = torch.tensor(np.stack([chirp(secs), 0.1 * chirp(secs)[::-1]]))
        expected = predict_recordings(learn, list(x))[["high", "low"]]
        np.testing.assert_allclose(waveform_model(learn)(x).detach(), expected, atol=1e-4)


@both
def test_the_waveform_model_exports(kind):
    learn, free = quiet(seq_learner(load(kind, level_db=-25, batch_tfms=SeqNormalize()))), torch.export.Dim.AUTO
    learn.fit(1)
    shapes = [{0: free, 1: free} if kind == "clips" else {0: free}]
    program = torch.export.export(waveform_model(learn), (torch.randn(2, SR),), dynamic_shapes=shapes)
    x = torch.tensor(chirp(3)).reshape(3, SR)[:, : 5000 if kind == "clips" else SR]
    expected = predict_recordings(learn, list(x))[["high", "low"]]
    np.testing.assert_allclose(program.module()(x).detach(), expected, atol=1e-3)
    if kind == "windows":
        runtime = pytest.importorskip("onnxruntime")
        torch.onnx.export(program, f="model.onnx", verbose=False)
        (scores,) = runtime.InferenceSession("model.onnx").run(None, {"samples": x.numpy()})
        np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_the_waveform_model_refuses_a_transform_that_it_cannot_hold():
    def louder(x):
        return x + 1 if x.ndim > 1 else x

    with pytest.raises(TypeError, match="louder"):
        waveform_model(Learner(load("windows", batch_tfms=louder), nn.Linear(1, 1)))


def test_weights_of_the_earlier_default_load_unless_the_spectrogram_has_changed():
    saved = quiet(seq_learner(load("windows"), "cnn"))
    saved.fit(1)
    saved.save("cnn")
    torch.testing.assert_close(
        quiet(seq_learner(load("windows"))).load("cnn", weights_only=False).get_preds(), saved.get_preds()
    )
    with pytest.raises(ValueError, match="n_fft"):
        seq_learner(load("windows", spec=MelSpec(32_000))).load("cnn", weights_only=False)
