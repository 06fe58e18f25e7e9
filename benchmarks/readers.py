"""Times the readers through `MinibatchSource`, each case in a new process.

    python benchmarks/readers.py DIRECTORY [CASE ...] [--original PYTHON] [--megabytes 110]

Files are made in DIRECTORY, once. `--original` names a Python that has CNTK 2.7, to time it too. The
half of this file that measures therefore runs on Python 3.6. The case "stream" writes 5 GB.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

#: For each CTF case: the minibatch size, and each field's (dimension, is_sparse).
CTF_CASES = {
    "integers": (256, {"labels": (10, False), "features": (784, False)}),
    "floats": (256, {"labels": (10, False), "features": (100, False)}),
    "sparse": (1024, {"S0": (943, True), "S1": (26, True), "S2": (129, True)}),
}
CTF_CASES["tiny"] = CTF_CASES["stream"] = CTF_CASES["floats"]
#: For each JPEG case: how many images, their width and height, and the side after scaling.
JPEG_CASES = {"jpeg": (1500, 500, 375, 224), "small-jpeg": (15000, 40, 40, 32)}


def ctf_lines(case, rng):
    """Like MNIST, like a table of measurements, and like ATIS."""
    for number in range(sys.maxsize):
        label = " ".join(map(str, np.eye(10, dtype=int)[number % 10]))
        if case == "integers":
            pixels = rng.randint(1, 256, 784) * np.repeat(rng.rand(196) < 0.2, 4)
            yield f"|labels {label} |features {' '.join(map(str, pixels.tolist()))}\n"
        elif case == "sparse":
            for step, word in enumerate(rng.randint(0, 943, rng.randint(4, 24)).tolist()):
                intent = f"|S1 {number % 26}:1 |# flight\t" * (step == 0)
                yield f"{number}\t|S0 {word}:1 |# word\t{intent}|S2 {word % 129}:1 |# O\n"
        else:
            yield f"|labels {label} |features {' '.join(map('{:.6f}'.format, rng.randn(100).tolist()))}\n"


def make_file(case, path, megabytes):
    rng = np.random.RandomState(0)
    with open(path + ".part", "w") as file:
        if case in JPEG_CASES:
            make_images(file, path + ".images", rng, *JPEG_CASES[case][:3])
        else:
            lines, size = ctf_lines(case, rng), {"tiny": 3000, "stream": 5e9}.get(case, megabytes * 1e6)
            block = "" if case == "sparse" else "".join(next(lines) for _ in range(3 if case == "tiny" else 5000))
            while size > 0:
                size -= file.write(block or next(lines))
    os.replace(path + ".part", path)


def make_images(file, directory, rng, count, width, height):
    import cv2

    os.makedirs(directory, exist_ok=True)
    for number in range(100):
        smooth = cv2.resize(rng.rand(height // 10, width // 10, 3) * 255, (width, height))
        cv2.imwrite(
            f"{directory}/{number}.jpg", (smooth + rng.randn(height, width, 3) * 8).clip(0, 255).astype(np.uint8)
        )
    file.writelines(f"{directory}/{number % 100}.jpg\t{number % 10}\n" for number in range(count))


def cntk_minibatches(case, path, window, threads):
    from cntk import io
    from cntk.io import transforms

    yield
    if case in JPEG_CASES:
        size, side = 64, JPEG_CASES[case][3]
        steps = [transforms.crop("randomside", side_ratio=0.875), transforms.scale(side, side, 3)]
        streams = io.StreamDefs(x=io.StreamDef("image", transforms=steps), y=io.StreamDef("label", 10))
        deserializer = io.ImageDeserializer(path, streams)
    else:
        size, fields = CTF_CASES[case]
        streams = io.StreamDefs(**{name: io.StreamDef(name, *field) for name, field in fields.items()})
        deserializer = io.CTFDeserializer(path, streams)
    options = {"randomization_window_in_chunks": window, "multithreaded_deserializer": bool(threads)}
    source = io.MinibatchSource(deserializer, max_sweeps=1, **options)
    while source.next_minibatch(size):
        yield


def torch_minibatches(case, path, window, workers):
    """The same work on OpenCV, which is faster than Pillow, sent between processes as bytes."""
    import cv2
    import torch

    side = JPEG_CASES[case][3]
    cv2.setNumThreads(1)
    torch.set_num_threads(1)

    class Images(list):
        def __getitem__(self, index):
            name, label = super().__getitem__(index).split("\t")
            image = cv2.imread(name)
            kept = round(min(image.shape[:2]) * 0.875)
            top, left = (np.random.randint(length - kept + 1) for length in image.shape[:2])
            image = cv2.resize(image[top : top + kept, left : left + kept], (side, side))
            image = cv2.flip(image, 1) if np.random.rand() < 0.5 else image
            return torch.from_numpy(np.ascontiguousarray(image.transpose(2, 0, 1))), int(label)

    yield
    # Forked workers start soonest.
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    with open(path) as lines:
        for images, _ in torch.utils.data.DataLoader(Images(lines), 64, shuffle=True, **options):
            yield images.float()


def measure(reader, case, path, window, threads):
    """From opening the file to the end of the first shuffled sweep. Importing the library is left out."""
    if case in JPEG_CASES and sys.version_info >= (3, 11):  # noqa: UP036
        import cv2  # noqa: F401
    minibatches = (torch_minibatches if reader == "torch" else cntk_minibatches)(case, path, int(window), int(threads))
    next(minibatches)
    start = time.perf_counter()
    for _ in minibatches:
        pass
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("cases", nargs="*", default=["tiny", "integers", "floats", "sparse", *JPEG_CASES])
    parser.add_argument("--original")
    parser.add_argument("--megabytes", type=int, default=110)
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.makedirs(options.directory, exist_ok=True)
    for case in options.cases:
        path = os.path.abspath(os.path.join(options.directory, case + ".txt"))
        if not os.path.exists(path):
            make_file(case, path, options.megabytes)
        cores = os.cpu_count()
        readers = [("cntk_layers", sys.executable, cores)]
        readers += [("CNTK 2.7", options.original, threads) for threads in (0, cores) if options.original]
        readers += [("torch", sys.executable, workers) for workers in (0, cores) if case in JPEG_CASES]
        for reader, python, threads in readers if options.repeats else []:
            command = [
                python,
                os.path.abspath(__file__),
                "--measure",
                reader,
                case,
                path,
                str(options.window),
                str(threads),
            ]
            environment = {**os.environ, "PYTHONPATH": ""} if python == options.original else None
            outputs = [subprocess.check_output(command, env=environment) for _ in range(options.repeats)]
            runs = [json.loads(output.splitlines()[-1]) for output in outputs]
            seconds, peak = map(statistics.median, zip(*runs))  # noqa: B905
            amount, unit = (
                (JPEG_CASES[case][0], "images") if case in JPEG_CASES else (os.path.getsize(path) / 1e6, "MB")
            )
            print(
                f"{case:11}{reader:12}{threads} threads{seconds:8.3f} s",
                f"{amount / seconds:7.0f} {unit}/s   peak {peak:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
