"""Feeds damaged files to each reader. Anything but data or a `ReadError` that names a file is a finding.

    python scripts/fuzz_readers.py [--seconds 600] [--seed 0] [TARGET ...]

The seconds are CPU time for each target; targets take turns. CTF is also compared with a plain reference
parser. Findings are saved in the working directory. A case that hangs ends the run with a traceback.
"""

import argparse
import base64
import collections
import faulthandler
import functools
import random
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import kaldi_native_io as kaldi
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from cntk_layers.readers import StreamDef, transforms  # noqa: E402

import cntk_layers as C  # noqa: E402
from tests.readers import samples  # noqa: E402

PIECES = [
    *(bytes([byte]) for byte in b'|#:.-+eE \t\r\n\0\xff"[],=@/\\0179'),
    *b"|x |y |# 1e39 1e-50 nan 00000000000000000000000000001 99999999999999999999 ... \xef\xbb\xbf".split(),
    *(number.to_bytes(4, order) for number in (0, 1, 2**31 - 1, 2**31, 2**32 - 1) for order in ("big", "little")),
]
TURN_SECONDS = 5
HANG_SECONDS = 300

#: Valid contents, and a function that reads contents.
Target = tuple[list[bytes], Callable[[bytes], object]]


def mutate(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 8])):
        at, other, piece = rng.randint(0, len(data)), rng.randint(0, len(data)), rng.choice(PIECES)
        data = rng.choice(
            [
                data[:at] + piece + data[at:],
                data[:at] + piece + data[at + len(piece) :],
                data[:at] + rng.randbytes(1) + data[at + 1 :],
                data[:at] + data[at + rng.randint(1, 8) :],
                data[:at] + data[other : other + 40] + data[at:],
                data[:at] if rng.random() < 0.3 else data[:at] + piece * rng.randint(2, 40) + data[at:],
            ]
        )
    return data


def make_targets(directory: Path, rng: random.Random) -> dict[str, Target]:
    def put(name: str, data: bytes) -> Path:
        (directory / name).write_bytes(data)
        return directory / name

    def sweep(deserializer: object) -> None:
        options = {"max_errors": rng.choice([0, 0, 100]), "randomize": rng.random() < 0.5}
        source = C.io.MinibatchSource(deserializer, max_sweeps=1, multithreaded_deserializer=False, **options)
        for minibatch in source.minibatches(20):
            for stream, data in minibatch.items():
                if data.num_samples * stream.dimension < 10**6:
                    data.asarray()

    def read_ctf(data: bytes) -> None:
        path = directory / "case.ctf"
        if not samples.check_ctf_against_reference(path, data, rng.choice([None, None, 10, 50])):
            sweep(samples.ctf(path, x=(3, False), y=(4, True)))

    def read_images(name: str, data: bytes, lines: bytes | None = None, mean: Path | None = None) -> None:
        steps = [transforms.crop("randomside", side_ratio=0.8), transforms.scale(4, 3, 3, scale_mode="pad")]
        path = put(name, data)
        streams = samples.image_streams(*steps, *([transforms.mean(mean)] if mean else []))
        reader = C.io.Base64ImageDeserializer if name.endswith(".b64") else C.io.ImageDeserializer
        sweep(reader(put("map.txt", lines) if lines else path, streams))

    def read_htk(scp: bytes, features: bytes) -> None:
        put("a.htk", features)
        sweep(C.io.HTKFeatureDeserializer({"x": StreamDef(shape=2, scp=put("a.scp", scp), context=(1, 2))}))

    def read_mlf(data: bytes) -> None:
        states = put("states", b"s0\ns1\n")
        sweep(C.io.HTKMLFDeserializer(states, {"y": StreamDef(shape=2, mlf=put("a.mlf", data))}, True))

    def read_kaldi(data: bytes) -> None:
        path = put("case.scp" if b"seed.ark" in data else "case.ark", data)
        sweep(C.io.KaldiDeserializer({"x": StreamDef(shape=2, scp=path, is_sparse=data.startswith(b"label"))}))

    pictures = [
        samples.encoded(samples.picture(), kind) for kind in ("PNG", "JPEG", "JPEG", "GIF", "TIFF", "BMP", "PPM")
    ]
    with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("d/a.png", put("a.png", pictures[0]).read_bytes())
    text = base64.b64encode(samples.encoded(samples.picture(2, 2)))
    features, scp = (
        samples.htk_bytes(np.arange(20).reshape(10, 2)),
        b"a.f=.../a.htk[0,3]\nb.f=.../a.htk[2,5]\n.../a.htk\n",
    )
    compressed = features[:8] + b"\0\4\4\x09" + features[12:]
    C.io.write_cbf(
        directory / "a.cbf",
        {"x": [np.ones((n, 2)) for n in (2, 1, 3)], "y": C.Value.one_hot([[1, 2], [0], [3]], 4)},
        70,
    )
    return {
        "ctf": (
            [
                b"|x 1 2 3 |y 0:1\n|y 3:.5 1:-2e-3 |x 4.25 -5 6E+2 |# note\n|x 70 800 9000|y\n",
                b"0 |x 1 22 333 |y 1:1\r\n0 |x 4 5 6\r\n|y 2:1\r\n\r\n17\t|x 7 8 9 |z a |y 0:1\r\n3 |x 1 1 1 |y\r\n",
                b"|x 0.123456789012345678 -1.5e-07 123456789012 |y 002:+1.\n",
            ],
            read_ctf,
        ),
        "cbf": ([(directory / "a.cbf").read_bytes()], lambda data: sweep(C.io.CBFDeserializer(put("case.cbf", data)))),
        "map": (
            [b".../a.png\t1\n.../a.zip@/d/a.png\t2.0\n", b"4\t.../a.png\t1\r\n5\t.../a.png\t0\r\n"],
            functools.partial(read_images, "case.txt"),
        ),
        "base64": (
            [b"1\t%s\n2\t%s\n" % (text, text), b"7\t1\t%s\r\n" % text],
            functools.partial(read_images, "case.b64"),
        ),
        "image": (pictures, lambda data: read_images("case.img", data, b".../case.img\t0\n")),
        "mean": (
            [samples.mean_xml(np.ones((3, 4, 3))).encode()],
            lambda data: read_images("case.txt", b".../a.png\t0", mean=put("mean.xml", data)),
        ),
        "htk": (
            [scp, features, compressed],
            lambda data: read_htk(data, features) if b".htk" in data else read_htk(scp, data),
        ),
        "mlf": ([b'#!MLF!#\n"*/a.lab"\n0 200000 s0 -1 p\n200000 300000 s1\n.\n"b.lab"\n0 3 s1\n3 4 s0\n.\n'], read_mlf),
        "kaldi": (kaldi_tables(directory), read_kaldi),
    }


def kaldi_tables(directory: Path) -> list[bytes]:
    tables, frames = [], np.arange(6, dtype=np.float32).reshape(3, 2)
    for writer, mode, key, value in [
        (kaldi.Int32VectorWriter, "ark", "label", ([0, 1, 1],)),
        (kaldi.Int32VectorWriter, "ark,t", "label", ([0, 1, 1],)),
        (kaldi.CompressedMatrixWriter, "ark", "u", (frames, kaldi.CompressionMethod.kSpeechFeature)),
        (kaldi.FloatMatrixWriter, "ark,t", "u", (frames,)),
        (kaldi.FloatMatrixWriter, "ark", "u", (frames,)),
    ]:
        with writer(f"{mode}:{directory}/seed.ark") as table:
            table.write(key + "1", *value)
            table.write(key + "2", *value)
        tables.append((directory / "seed.ark").read_bytes())
    return [*tables, b"u1 .../seed.ark:3\nu2 .../seed.ark:3[1:2]\n"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, findings = random.Random(options.seed), set()
    spent: dict[str, float] = collections.defaultdict(float)
    cases: collections.Counter[str] = collections.Counter()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as directory:
        targets = make_targets(Path(directory), rng)
        names = options.targets or list(targets)
        while spent[name := min(names, key=spent.__getitem__)] < options.seconds:
            (seeds, read), start = targets[name], time.process_time()
            while time.process_time() - start < min(TURN_SECONDS, options.seconds):
                data = mutate(rng.choice(seeds), rng)
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                cases[name] += 1
                try:
                    read(data)
                except Exception as error:
                    place = name, type(error), traceback.extract_tb(error.__traceback__)[-1].lineno
                    if not (isinstance(error, C.io.ReadError) and directory in str(error)) and place not in findings:
                        findings.add(place)
                        Path(f"finding-{name}-{len(findings)}").write_bytes(data)
                        print(f"finding-{name}-{len(findings)}: {data!r:.300}\n{traceback.format_exc(-3)}")
            spent[name] += time.process_time() - start
            print(
                f"{name}: {spent[name]:.0f} CPU-seconds, {cases[name]} cases; {len(findings)} findings in all",
                flush=True,
            )
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
