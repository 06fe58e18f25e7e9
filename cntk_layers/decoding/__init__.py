"""Greedy, sampled and beam search decoding: of any model that predicts a sequence's next token, and of CTC."""

from cntk_layers.decoding.ctc import Transcript, ctc_beam_search, ctc_greedy_search
from cntk_layers.decoding.decoder import Decoder, Hypothesis

__all__ = ["Decoder", "Hypothesis", "Transcript", "ctc_beam_search", "ctc_greedy_search"]
