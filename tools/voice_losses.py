"""What training minimizes."""

import math

import torch
from torch import Tensor

from tensorserve.models.waveflow.config import AudioConfig
from tensorserve.models.waveflow.frontend import filter_bank

# Transform length and mel bands: short windows hold the timing, long ones the harmonics.
RESOLUTIONS = ((128, 20), (256, 40), (512, 64), (1024, 128), (2048, 256))


def negative_log_likelihood(z: Tensor, log_det: Tensor) -> Tensor:
    """In nats per sample, for a standard normal z."""
    return (z.square().sum() / 2 - log_det.sum()) / z.numel() + math.log(2 * math.pi) / 2


def _power(audio: Tensor, n_fft: int) -> Tensor:
    window = torch.hann_window(n_fft, device=audio.device)
    spectrum = torch.stft(audio, n_fft, n_fft // 4, window=window, return_complex=True)
    return torch.view_as_real(spectrum).square().sum(-1) + 1e-9


class SpectralLoss:
    """Compares synthesized audio with the recording, without regard to phase."""

    def __init__(self, sample_rate: int, device: str) -> None:
        self.banks = {
            n_fft: torch.tensor(
                filter_bank(
                    AudioConfig(
                        sample_rate=sample_rate,
                        n_fft=n_fft,
                        win_length=n_fft,
                        hop_length=n_fft // 4,
                        fmax=None,
                        n_mels=bands,
                    )
                ),
                dtype=torch.float32,
                device=device,
            )
            for n_fft, bands in RESOLUTIONS
        }
        hertz = torch.fft.rfftfreq(512, 1 / sample_rate, device=device)
        centres = 150 * 2 ** (torch.arange(17, device=device)[:, None] / 3)
        self.third_octaves = ((hertz / centres).log2().abs() < 1 / 6).float()

    def mel_distance(self, made: Tensor, real: Tensor) -> Tensor:
        """Log-mel error, plus the relative error of the magnitudes, which favours the peaks."""
        total = made.new_zeros(())
        for n_fft, bank in self.banks.items():
            ours, theirs = (bank @ _power(audio, n_fft).sqrt() + 1e-5 for audio in (made, real))
            total = total + (ours.log() - theirs.log()).abs().mean()
            total = total + (ours - theirs).norm() / theirs.norm()
        return total / len(self.banks)

    def envelope_distance(self, made: Tensor, real: Tensor) -> Tensor:
        """One minus the correlation of third-octave envelopes, on which STOI is also built."""
        ours, theirs = (
            (self.third_octaves @ _power(audio, 512) + 1e-9).sqrt() for audio in (made, real)
        )
        ours, theirs = (part - part.mean(-1, keepdim=True) for part in (ours, theirs))
        return 1 - torch.cosine_similarity(ours, theirs, dim=-1).mean()
