"""Recordings and transcripts, with a blank that is not the last output."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
import torch.nn.functional as F
import transformers as hf
from fastai.learner import load_learner
from fastai.metrics import accuracy

from fastai_varlen.all import (
    AudioDataLoaders,
    CTCLoss,
    SeqDataLoaders,
    SeqTargetBlock,
    TokenErrorRate,
    TokenizerBlock,
    WordErrorRate,
    generate,
    seq_learner,
    waveform_model,
)
from fastai_varlen.nn.losses import edit_distance
from tests import pretrained_toys as toys
from tests.toys import quiet
from tests.training.test_pretrained import close, learner, logits_of

VOCAB = ["<pad>", "<s>", "|", "A", "B", "C"]
TEXTS = ["AB|C", "CAB", "A|B|CC", "BA|AB", "C", "AC|B"]
WAVES = [toys.wave(n) / 8 for n in (9, 20, 31, 14, 3, 25)]


def recordings(vocab, labels=TEXTS, **kwargs):
    for at, wave in enumerate(WAVES):
        soundfile.write(f"{at}.wav", wave, 1000, subtype="FLOAT")
    table = pd.DataFrame({"file": [f"{at}.wav" for at in range(6)], "text": labels, "valid": [True] * 4 + [False] * 2})
    kwargs |= {"y_block": SeqTargetBlock(vocab, aligned=False)} if labels is TEXTS else {}
    return AudioDataLoaders.from_df(table, **{"valid_col": "valid", "budget_secs": 4, "sr": 1000} | kwargs)


def error_rate(found, expected):
    return sum(map(edit_distance, found, expected)) / sum(map(len, expected))


def words(texts):
    return [text.replace("|", " ").split() for text in texts]


@pytest.mark.parametrize("vocab", [VOCAB, {label: VOCAB.index(label) for label in sorted(VOCAB)}], ids=["list", "ids"])
def test_raw_audio_reaches_wav2vec2_and_its_blank_is_used(vocab):
    model = toys.wav2vec2(ctc_loss_reduction="mean").eval()
    items = [{"input_values": x, "labels": list(map(VOCAB.index, text))} for x, text in zip(WAVES[:4], TEXTS)]
    paths = [toys.alone(model, item).logits[0].argmax(-1).unique_consecutive() for item in items]
    heard = [[VOCAB[at] for at in path if at] for path in paths]
    learn = quiet(seq_learner(recordings(vocab), model, metrics=[TokenErrorRate(), WordErrorRate()]))
    expected = [error_rate(heard, TEXTS[:4]), error_rate(words(map("".join, heard)), words(TEXTS[:4]))]
    assert list(learn.validate()) == pytest.approx([toys.mean_loss(model, items).item(), *expected], abs=1e-4)
    assert learn.predict("1.wav")[0] == "".join(heard[1])
    learn.fit(1)

    in_dicts = toys.loaders(lambda at: items[at], lengths=[0, 1, 2, 3, 0, 1], n_valid=4)
    learn = quiet(seq_learner(in_dicts, model, metrics=[TokenErrorRate(), WordErrorRate(separator=2)]))
    from_files = quiet(seq_learner(recordings(vocab), model, metrics=learn.metrics))
    assert list(learn.validate()) == pytest.approx(list(from_files.validate()), abs=1e-4)


def test_recordings_are_classified_as_they_are_alone():
    model = toys.wav2vec2(hf.Wav2Vec2ForSequenceClassification, num_labels=2).eval()
    found = quiet(seq_learner(recordings(None, list("ababab")), model)).get_preds()[0]
    expected = [toys.alone(model, {"input_values": wave}).logits[0].softmax(0) for wave in WAVES[:4]]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("vocab", [VOCAB[1:], None])
def test_a_vocabulary_that_is_not_the_models_is_refused(vocab):
    with pytest.raises(ValueError, match="Output 0 is the blank.*each of the model's 6 outputs"):
        quiet(seq_learner(recordings(vocab), toys.wav2vec2())).validate()


def test_a_new_head_may_have_its_blank_last():
    learn = quiet(seq_learner(recordings(None), toys.wav2vec2(vocab_size=5)))
    assert learn.loss_func.blank is None and np.isfinite(learn.validate()[0])


@pytest.mark.parametrize("blank", [0, 2, -1])
def test_any_output_can_be_the_blank(blank):
    pred, lens = torch.randn(2, 9, 5), torch.tensor([9, 6])
    targ, n_labels = torch.tensor([[1, 3, 3], [3, 1, -100]]), torch.tensor([3, 2])
    expected = F.ctc_loss(pred.log_softmax(-1).transpose(0, 1), targ.clamp(min=0), lens, n_labels, blank % 5)
    torch.testing.assert_close(CTCLoss(blank=blank)(pred, targ, lens), expected)


def test_a_blank_that_is_a_label_or_no_output_is_refused():
    with pytest.raises(ValueError, match="item 1 holds 0.*0 is the blank"):
        CTCLoss(blank=0)(torch.randn(2, 4, 3), torch.tensor([[1], [0]]), [4, 4])
    with pytest.raises(ValueError, match="not among the model's 3 outputs"):
        CTCLoss(blank=3)(torch.randn(1, 4, 3), torch.tensor([[1]]), [4])


def test_our_models_take_a_vocabulary_that_holds_its_blank():
    dls = SeqDataLoaders.from_arrays(WAVES, TEXTS, y_block=SeqTargetBlock(VOCAB, aligned=False), bs=2, seed=0)
    learn = quiet(seq_learner(dls, config={"channels": (4,)}, loss_func=CTCLoss(blank=0), metrics=WordErrorRate()))
    learn.fit(1)
    text, _, scores = learn.predict(WAVES[0])
    assert scores.shape[-1] == len(VOCAB) and "<pad>" not in text


def test_words_need_a_separator():
    dls = SeqDataLoaders.from_arrays(WAVES, ["ab"] * 6, y_block=SeqTargetBlock(aligned=False), bs=2)
    with pytest.raises(ValueError, match="separator="):
        quiet(seq_learner(dls, config={"channels": (4,)}, metrics=WordErrorRate())).validate()


def saved(model, extractor):
    model.save_pretrained("checkpoint")
    extractor.save_pretrained("checkpoint")
    return type(model).from_pretrained("checkpoint")


def test_the_rate_and_the_normalisation_are_the_checkpoints_also_in_an_export():
    model = saved(
        toys.wav2vec2(feat_extract_norm="layer", conv_bias=True),
        extractor := hf.Wav2Vec2FeatureExtractor(sampling_rate=2000),
    )
    learn = quiet(seq_learner(recordings(VOCAB, sr=None), model))
    learn.export("model.pkl")
    expected = [
        model(**extractor(soxr.resample(x, 1000, 2000), sampling_rate=2000, return_tensors="pt")).logits[0]
        for x in WAVES[:4]
    ]
    close([one.as_subclass(torch.Tensor) for one in logits_of(learn)], expected)
    close(load_learner("model.pkl").predict("1.wav")[2].as_subclass(torch.Tensor), expected[1].softmax(-1))


def test_a_model_without_a_feature_extractor_needs_the_rate():
    with pytest.raises(ValueError, match="`sr`"):
        seq_learner(recordings(VOCAB, sr=None), toys.wav2vec2())


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_whisper_hears_files_learns_from_texts_and_writes():
    extractor = hf.WhisperFeatureExtractor(8, sampling_rate=1000, hop_length=50, chunk_length=2, n_fft=100)
    settings = {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": [0, 1, 2]}
    model, tokenizer = saved(toys.tiny("whisper", "SpeechSeq2Seq", **settings), extractor), toys.tokenizer()
    texts = [toys.words(n) for n in (2, 5, 1, 3, 4, 2)]
    learn = quiet(seq_learner(recordings(None, texts, y_block=TokenizerBlock(tokenizer), sr=None), model))
    features = [extractor(x, sampling_rate=1000, return_tensors="pt")["input_features"] for x in WAVES]
    close(
        logits_of(learn)[1].as_subclass(torch.Tensor),
        model(features[1], labels=torch.tensor([tokenizer.encode(texts[1])])).logits[0],
    )
    expected = [
        tokenizer.decode(model.generate(x, max_new_tokens=4)[0], skip_special_tokens=True) for x in features[:3]
    ]
    assert generate(learn, ["0.wav", "1.wav", "2.wav"], max_new_tokens=4) == expected
    assert generate(learn, Path("0.wav"), max_new_tokens=4) == expected[:1]
    learn.fit(1)


def frames(n):
    return {
        "input_features": np.random.default_rng(n).normal(size=(n, 8)).astype("f4"),
        "labels": toys.tokens(n % 2 + 1, 5, 1),
    }


def w2v_bert():
    sizes = toys.SIZES | {"feature_projection_input_dim": 8, "output_hidden_size": 16, "conv_depthwise_kernel_size": 3}
    return hf.Wav2Vec2BertForCTC(hf.Wav2Vec2BertConfig(vocab_size=6, add_adapter=True, **sizes))


def parakeet():
    encoder = toys.SIZES | {"num_mel_bins": 8, "subsampling_conv_channels": 4, "subsampling_factor": 4}
    return hf.ParakeetForCTC(hf.ParakeetCTCConfig(vocab_size=6, pad_token_id=5, encoder_config=encoder))


def masking(family):
    sizes = toys.wav2vec2().config.to_diff_dict() | {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
    return hf.AutoModelForCTC.from_config(hf.AutoConfig.for_model(**sizes | {"model_type": family, "vocab_size": 6}))


@pytest.mark.parametrize(
    "build, make",
    [(w2v_bert, frames), (parakeet, frames), *((partial(masking, name), toys.speech) for name in ("hubert", "wavlm"))],
)
@pytest.mark.filterwarnings("ignore:Support for mismatched key_padding_mask")
def test_other_encoders_give_their_own_loss_and_each_items_own_logits(build, make):
    model, sizes = build().eval(), [20, 31, 45, 60, 31]
    items = [one | {"attention_mask": [1] * len(next(iter(one.values())))} for one in map(make, sizes)]
    learn = learner(toys.loaders(make, lengths=sizes * 2, n_valid=5), model, metrics=TokenErrorRate())
    expected = [toys.alone(model, item) for item in items]
    close([one.as_subclass(torch.Tensor) for one in logits_of(learn)], [one.logits[0] for one in expected])
    close(learn.validate()[0], np.mean([one.loss.item() for one in expected]))


@pytest.mark.parametrize("one_hot", [True, False])
def test_a_tagger_of_frames_is_not_taken_for_ctc(one_hot):
    model = toys.wav2vec2(hf.Wav2Vec2ForAudioFrameClassification).eval()

    def make(n, one_hot=one_hot):
        ids = toys.tokens(int(model._get_feat_extract_output_lengths(len(toys.wave(n)))), 3, 0)
        return {"input_values": toys.wave(n), "labels": np.eye(3, dtype=int)[ids] if one_hot else ids}

    expected = [toys.alone(model, make(n, True)) for n in toys.LENGTHS[:6]]
    right = [
        (one.logits[0].argmax(1) == torch.tensor(make(n, False)["labels"])) for one, n in zip(expected, toys.LENGTHS)
    ]
    loss = sum(one.loss.item() * len(hits) for one, hits in zip(expected, right)) / sum(map(len, right))
    close(
        list(learner(toys.loaders(make), model, metrics=accuracy).validate()),
        [loss, torch.cat(right).float().mean().item()],
    )


def test_a_checkpoint_in_half_precision_takes_float_waveforms():
    model = toys.wav2vec2(hf.Wav2Vec2ForSequenceClassification).eval()
    expected = learner(toys.loaders(toys.clip), model).get_preds()[0]
    found = learner(toys.loaders(toys.clip), model.bfloat16()).get_preds()[0]
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


def test_a_checkpoint_is_not_exported_without_its_feature_extractor():
    with pytest.raises(TypeError, match="save_pretrained"):
        waveform_model(seq_learner(recordings(VOCAB), toys.wav2vec2()))
