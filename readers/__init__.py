"""Deserializers and minibatch sources. NumPy in and out, no JAX."""

from cntk_layers.readers import transforms
from cntk_layers.readers.base import (
    DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    UserMinibatchSource,
)
from cntk_layers.readers.cbf import CBFDeserializer, write_cbf
from cntk_layers.readers.ctf import CTFDeserializer
from cntk_layers.readers.errors import ReadError
from cntk_layers.readers.from_data import MinibatchSourceFromData
from cntk_layers.readers.images.deserializers import Base64ImageDeserializer, ImageDeserializer
from cntk_layers.readers.images.maps import write_image_map
from cntk_layers.readers.minibatch import MinibatchData
from cntk_layers.readers.source import MinibatchSource
from cntk_layers.readers.speech.htk import HTKFeatureDeserializer
from cntk_layers.readers.speech.kaldi import KaldiDeserializer
from cntk_layers.readers.speech.mlf import HTKMLFDeserializer
from cntk_layers.readers.streams import StreamConfiguration, StreamDef, StreamDefs, StreamInformation
from cntk_layers.readers.user import UserDeserializer
from cntk_layers.readers.whole import mean_and_inverse_std, read_all
from cntk_layers.readers.writing import sequence_to_cntk_text_format, write_ctf

__all__ = [
    "Base64ImageDeserializer",
    "CBFDeserializer",
    "CTFDeserializer",
    "DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS",
    "FULL_DATA_SWEEP",
    "HTKFeatureDeserializer",
    "HTKMLFDeserializer",
    "INFINITELY_REPEAT",
    "ImageDeserializer",
    "KaldiDeserializer",
    "MinibatchData",
    "MinibatchSource",
    "MinibatchSourceFromData",
    "ReadError",
    "StreamConfiguration",
    "StreamDef",
    "StreamDefs",
    "StreamInformation",
    "UserDeserializer",
    "UserMinibatchSource",
    "mean_and_inverse_std",
    "read_all",
    "sequence_to_cntk_text_format",
    "transforms",
    "write_cbf",
    "write_ctf",
    "write_image_map",
]
