"""Step-wise decoding, with the contract of Paddle's `Decoder` in static mode."""

from tensorserve.models.decoding.beam_search import BeamSearchDecoder
from tensorserve.models.decoding.decoder import Decoder, dynamic_decode

__all__ = ["BeamSearchDecoder", "Decoder", "dynamic_decode"]
