"""Times pretrained Transformers beside `transformers` on PyTorch: encoding, fine-tuning and generation.

    python benchmarks/pretrained.py TEXT_FILE [--torch-python PATH] [--tasks encode finetune generate]

TEXT_FILE is any English text; its sentences are the data. The toolkits take turns, each in a process of its own.
PyTorch runs in float32 with its fused attention and fused Adam, and, like ours, with no dropout on attention weights.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
MAX_LENGTH, NEW_TOKEN_COUNT, LEARNING_RATE = 128, 24, 2e-5
#: For each task, the model and the numbers of sentences in a batch and in all.
TASKS = {"encode": (ENCODER, 32, 512), "finetune": (ENCODER, 32, 128), "generate": (DECODER, 16, 32)}


def read_sentences(path, model_name, count):
    """A seeded sample of the text's sentences, as lists of token ids."""
    from tokenizers import Tokenizer, Truncation

    tokenizer, truncation = Tokenizer.from_pretrained(model_name).compile(), Truncation(max_length=MAX_LENGTH)
    sentences = re.split(r"(?<=[.?!]) ", " ".join(Path(path).read_text("utf-8").split()))
    chosen = np.random.default_rng(0).choice(len(sentences), count, replace=False)
    return [tokenizer.encode(sentences[index], padding=None, truncation=truncation).ids for index in chosen]


def create_cntk_task(task, model_name):
    import optax

    import cntk as C

    model = C.pretrained.load_transformer(model_name)
    if task == "encode":
        return lambda batch: [states[0, 0] for states in model.eval(batch)]
    if task == "generate":
        decoder = C.decoding.Decoder(model, model.arguments[0], max_length=NEW_TOKEN_COUNT)
        return lambda batch: decoder.greedy(prompts=batch)
    logits, labels = C.layers.Dense(2)(C.sequence.first(model)), C.input_variable(2, is_sparse=True)
    trainer = C.Trainer(logits, (C.cross_entropy_with_softmax(logits, labels), None), optax.adam(LEARNING_RATE))

    def train_batch(batch):
        trainer.train_minibatch({model.arguments[0]: batch, labels: [len(each) % 2 for each in batch]})
        return [trainer.previous_minibatch_loss_average]

    return train_batch


def create_torch_task(task, model_name):
    import torch
    import transformers

    def pad_batch(batch, side="right"):
        def pad(rows):
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

        rows = [torch.tensor(each) for each in batch]
        return {"input_ids": pad(rows), "attention_mask": pad([torch.ones_like(row) for row in rows])}

    if task == "generate":
        decoder = transformers.AutoModelForCausalLM.from_pretrained(model_name)
        options = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return torch.inference_mode()(
            lambda batch: decoder.generate(**pad_batch(batch, "left"), **options)[:, -NEW_TOKEN_COUNT:].tolist()
        )
    model = transformers.AutoModel.from_pretrained(
        model_name, add_pooling_layer=False, attention_probs_dropout_prob=0.0
    )
    if task == "encode":
        return torch.inference_mode()(lambda batch: model(**pad_batch(batch)).last_hidden_state[:, 0, 0].tolist())
    head = torch.nn.Linear(model.config.hidden_size, 2)
    optimizer = torch.optim.Adam([*model.train().parameters(), *head.parameters()], LEARNING_RATE, fused=True)

    def train_batch(batch):
        logits = head(model(**pad_batch(batch)).last_hidden_state[:, 0])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([len(each) % 2 for each in batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return [loss.item()]

    return train_batch


def serve_requests(toolkit, task):
    """For each list of batches on standard input, print the time that it takes and its results."""
    run_batch = (create_cntk_task if toolkit == "cntk" else create_torch_task)(task, TASKS[task][0])
    for line in sys.stdin:
        batches, start_time = json.loads(line), time.perf_counter()
        results = [result for batch in batches for result in run_batch(batch)]
        print(json.dumps([time.perf_counter() - start_time, np.array(results).tolist()]), flush=True)


def request_run(worker, batches):
    print(json.dumps(batches), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare_toolkits(task, options):
    model_name, batch_size, count = TASKS[task]
    sentences = read_sentences(options.text_file, model_name, count)
    lengths = list(map(len, sentences))
    print(f"{task}: {count} sentences of {min(lengths)} to {max(lengths)} tokens, mean {np.mean(lengths):.0f}")
    interpreters = {"cntk": sys.executable, **({"torch": options.torch_python} if options.torch_python else {})}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        toolkit: subprocess.Popen([python, __file__, options.text_file, "--serve", toolkit, "--tasks", task], **pipes)
        for toolkit, python in interpreters.items()
    }
    for worker in workers.values():
        request_run(worker, [])
    for order, data in [("shuffled", sentences), ("sorted by length", sorted(sentences, key=len))]:
        batches = [data[start : start + batch_size] for start in range(0, count, batch_size)]
        rounds = [{name: request_run(x, batches) for name, x in workers.items()} for _ in range(options.rounds)]
        best = {name: min(each[name][0] for each in rounds) for name in workers}
        report = ", ".join(f"{name} {best[name]:.2f} s (first pass {rounds[0][name][0]:.2f})" for name in workers)
        if options.torch_python:
            report += f"; ratio {best['torch'] / best['cntk']:.2f}"
            if task != "finetune":
                difference = np.abs(np.subtract(rounds[0]["cntk"][1], rounds[0]["torch"][1])).max()
                report += f"; largest difference {difference:.1g}"
        print(f"  {order}: {report}", flush=True)
    for worker in workers.values():
        worker.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file")
    parser.add_argument("--torch-python", help="a Python interpreter that has PyTorch and transformers")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3, help="the number of passes over the sentences")
    parser.add_argument("--serve", choices=["cntk", "torch"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve_requests(options.serve, *options.tasks)
        return
    for task in options.tasks:
        compare_toolkits(task, options)


if __name__ == "__main__":
    main()
