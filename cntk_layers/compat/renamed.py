"""Points programs from the 2.0 betas to the names that CNTK 2.7 uses."""

from __future__ import annotations

from typing import NoReturn

_REPLACEMENTS = {
    "Input": "input_variable, or sequence.input_variable",
    "Placeholder": "placeholder",
    "adam_sgd": "adam, or fsadagrad",
    "blocks": "layers",
    "future_value": "sequence.future_value",
    "gaussian": "normal",
    "learner": "learners",
    "models": "layers",
    "past_value": "sequence.past_value",
    "placeholder_variable": "placeholder",
    "save_model": "model.save(path)",
    "text_format_minibatch_source": "io.MinibatchSource(io.CTFDeserializer(...))",
}


def raise_missing_attribute(name: str) -> NoReturn:
    hint = f"; CNTK 2.7 has {_REPLACEMENTS[name]} instead" if name in _REPLACEMENTS else ""
    raise AttributeError(f"module 'cntk' has no attribute '{name}'{hint}")
