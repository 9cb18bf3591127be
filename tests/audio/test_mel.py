import numpy as np
import pytest
import torch

from fastai_varlen.all import MelSpec, PadBatch, RepeatPad, TensorMel, read_audio
from tests.audio.sounds import SPEC, SR, chirp, tone, write

pytestmark = pytest.mark.filterwarnings("ignore:.*mel bands fall between")
SETTINGS = [
    {"sr": 32_000, "n_fft": 512, "hop_length": 256, "n_mels": 128, "top_db": 80},
    {"sr": 22_050, "n_fft": 401, "hop_length": 100, "n_mels": 30, "top_db": 50, "f_min": 300, "f_max": 9000},
]


def reference(x, sr, n_fft, hop_length, n_mels, top_db, f_min=0, f_max=None):
    """Slaney's mel spectrogram from its definition, in float64 and loops."""

    def mel(hz):
        return hz / (200 / 3) if hz < 1000 else 15 + 27 * np.log(hz / 1000) / np.log(6.4)

    def hertz(mel):
        return mel * 200 / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27)

    edges = [hertz(one) for one in np.linspace(mel(f_min), mel(f_max or sr / 2), n_mels + 2)]
    bins = np.arange(n_fft // 2 + 1) * sr / n_fft
    filters = [
        np.minimum((bins - low) / (mid - low), (high - bins) / (high - mid)).clip(0) * 2 / (high - low)
        for low, mid, high in zip(edges, edges[1:], edges[2:])
    ]
    window = np.sin(np.pi * np.arange(n_fft) / n_fft) ** 2
    power = [abs(np.fft.rfft(x[at : at + n_fft] * window)) ** 2 for at in range(0, len(x) - n_fft + 1, hop_length)]
    decibels = 10 * np.log10((np.array(filters) @ np.array(power).T).clip(1e-10))
    return decibels.clip(decibels.max() - top_db)


@pytest.mark.parametrize("settings", SETTINGS)
def test_values_match_the_definition(settings):
    x = chirp(5, settings["sr"])
    np.testing.assert_allclose(MelSpec(**settings)(x), reference(x, **settings), atol=0.01)


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("settings", SETTINGS)
def test_values_match_librosa(settings):
    librosa, x = pytest.importorskip("librosa"), chirp(5, settings["sr"])
    theirs = {name.replace("f_m", "fm"): value for name, value in settings.items() if name != "top_db"}
    expected = librosa.power_to_db(
        librosa.feature.melspectrogram(y=x, center=False, **theirs), top_db=settings["top_db"]
    )
    np.testing.assert_allclose(MelSpec(**settings)(x), expected, atol=0.01)


def test_frames_are_counted_exactly():
    spec, lens = MelSpec(16_000), [0, 1, 511, 512, 767, 768, 160_000]
    assert spec.out_lens(lens).tolist() == [0, 1, 1, 1, 1, 2, 624]
    assert [spec(torch.ones(2, 1, n)).shape for n in lens] == [(2, 1, 128, n) for n in (0, 1, 1, 1, 1, 2, 624)]
    batch = spec(PadBatch(with_lens=True, width=170_000).collate([torch.ones(160_000), torch.ones(1)]))
    assert batch.lens.tolist() == [624, 1] and batch.lens.dtype == torch.int64


def test_the_floor_is_each_waveforms_own_and_silence_is_finite():
    spec, quiet = MelSpec(SR, top_db=50), tone(440, 1, amplitude=1e-3)
    together = spec(np.stack([quiet, tone(440, 1, amplitude=1), quiet * 0]))
    np.testing.assert_allclose(together[0], spec(quiet), atol=1e-3)
    assert float(together[0].max() - together[0].min()) == pytest.approx(50, abs=1e-3)
    assert (together[2] == -100).all()


@pytest.mark.parametrize("size", [None, (8, 12)])
@pytest.mark.parametrize(
    "pad", [PadBatch(9, with_lens=True), PadBatch(9, side="left", with_lens=True), RepeatPad(with_lens=True)]
)
def test_in_a_padded_batch_each_item_is_as_it_is_alone(pad, size):
    spec = MelSpec(SR, n_fft=256, hop_length=100, n_mels=16, top_db=30, size=size)
    items = [torch.from_numpy(chirp(1)[None, :n] * gain) for n, gain in ((100, 1), (1234, 1e-3), (5000, 1))]
    batch, y = spec(pad.collate([(item, 7) for item in items]))
    assert isinstance(batch.data, TensorMel) and y.tolist() == [7] * 3
    for row, item in zip(batch.unpad(), items):
        np.testing.assert_allclose(row, spec(item), atol=1e-3)


def test_it_works_on_the_inputs_device_and_in_full_precision():
    assert SPEC(torch.empty(3, 1000, device="meta")).device.type == "meta"
    with torch.autocast("cpu"):
        mixed = SPEC(chirp(1))
    assert torch.equal(mixed, SPEC(chirp(1)))


def test_a_tone_is_drawn_at_its_frequency_and_time():
    spec = MelSpec(32_000)
    mel = spec(tone(4000, 2, 32_000))
    ax = mel.show()
    height = {label.get_text(): label.get_position()[1] for label in ax.get_yticklabels()}["4"]
    assert int(height) == mel.mean(1).argmax() and ax.get_xlim()[1] == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("size", [None, (8, 12)])
def test_it_exports_for_any_batch_and_length(size):
    class Front(torch.nn.Module):
        def forward(self, x):
            return spec(x)

    spec, free = MelSpec(SR, n_fft=256, n_mels=16, size=size), torch.export.Dim.AUTO
    program = torch.export.export(Front(), (torch.randn(2, 3000),), dynamic_shapes=[{0: free, 1: free}])
    x = torch.randn(3, 5000)
    np.testing.assert_allclose(program.module()(x), spec(x), atol=1e-3)


def test_bands_far_below_the_peak_hold_no_rounding_of_the_fft():
    x, settings = tone(440, 1), {"sr": SR, "n_fft": 256, "hop_length": 128, "n_mels": 16, "top_db": 120}
    np.testing.assert_allclose(MelSpec(**settings)(x), reference(x, **settings), atol=1e-4)


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="at 16000 Hz"):
        SPEC(read_audio(write("a.wav", tone(440, 1), 16_000)))
    with pytest.raises(TypeError, match="got a spectrogram"):
        SPEC(SPEC(chirp(1)))
    with pytest.raises(TypeError, match="int16"):
        SPEC(np.zeros(999, np.int16))
    for wrong in ({"n_mels": 0}, {"top_db": -80}, {"f_max": SR}, {"size": (0, 4)}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            MelSpec(SR, **wrong)


@pytest.mark.parametrize("sr, empty", [(32_000, 4), (44_100, 11), (48_000, 13), (250_000, 38)])
def test_no_band_is_empty_unless_n_fft_is_given(sr, empty):
    noise = torch.randn(sr)
    assert (MelSpec(sr, top_db=None)(noise).amax(1) > -100).all() and MelSpec(16_000).n_fft == 512
    with pytest.warns(UserWarning, match=f"of the 128 mel bands.*n_fft={MelSpec(sr).n_fft}"):
        assert (MelSpec(sr, n_fft=512, top_db=None)(noise).amax(1) == -100).sum() == empty
