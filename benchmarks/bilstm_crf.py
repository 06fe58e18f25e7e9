"""A BiLSTM-CRF on the characters and words of ATIS: the time of a training step beside PyTorch, or its slot F1.

PyTorch's CRF gets the fastest form of the forward algorithm, a scaled matmul, although that underflows for extreme
scores. Both toolkits start each step from lists of ids.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from bilstm_common import add_timing_options, compare_toolkits, create_torch_bilstm

CHARACTER_COUNT, CHARACTER_SIZE, SPELLING_SIZE, WORD_SIZE, HIDDEN_SIZE = 128, 24, 32, 100, 128
DROPOUT_RATE, LEARNING_RATE, BATCH_SIZE, TIMED_BATCH_COUNT = 0.5, 4e-3, 32, 40


class Sentences(NamedTuple):
    characters: list[list[list[int]]]
    words: list[list[int]]
    tags: list[list[int]]


def read_sentences(path, vocabulary):
    """Read the streams S0 (words) and S2 (slots) of a CTF file, without each sentence's start and end markers."""
    words, tags = [], []
    for _, lines in itertools.groupby(path.read_text().splitlines(), lambda line: line.split()[0]):
        steps = list(lines)[1:-1]
        for sequences, stream in (words, "|S0 "), (tags, "|S2 "):
            sequences.append([int(line.split(stream)[1].split(":")[0]) for line in steps])
    return Sentences([[list(vocabulary[word].encode("ascii")) for word in ids] for ids in words], words, tags)


def create_model(word_count, tag_names):
    import cntk as C
    from cntk.layers import CRF, LSTM, Bidirectional, Dense, Dropout, Embedding, Fold, Sequential

    characters = C.sequence.input_variable(CHARACTER_COUNT, is_sparse=True, nested=True, name="characters")
    words = C.sequence.input_variable(word_count, is_sparse=True, name="words")
    embedded = Embedding(CHARACTER_SIZE)(characters)
    spellings = [Fold(LSTM(SPELLING_SIZE), go_backwards)(embedded) for go_backwards in (False, True)]
    encoder = Sequential([Dropout(DROPOUT_RATE), Bidirectional(LSTM(HIDDEN_SIZE)), Dropout(DROPOUT_RATE)])
    scores = Dense(len(tag_names))(encoder(C.splice(Embedding(WORD_SIZE)(words), *spellings)))
    return CRF(len(tag_names), C.layers.list_forbidden_transitions(tag_names))(scores)


def report_slot_f1(word_count, tag_names, train, test, epoch_count):
    """The test set is scored once, after the last epoch."""
    import optax

    import cntk as C

    C.set_fixed_random_seed(1)
    model = create_model(word_count, tag_names)
    schedule = optax.linear_schedule(LEARNING_RATE, 0, epoch_count * -(-len(train.words) // BATCH_SIZE))
    options = {"loss": C.layers.crf_loss, "batch_size": BATCH_SIZE}
    model.fit(train._asdict(), "tags", optimizer=optax.adam(schedule), epochs=epoch_count, verbose=2, **options)
    scores = model.evaluate(test._asdict(), "tags", metrics=[C.metrics.SpanF1(tag_names)])
    print(f"slot F1 on the test set: {100 * scores['span_f1']:.2f}")


def create_our_step(word_count, tag_names):
    import optax

    import cntk as C

    model, tags = create_model(word_count, tag_names), C.sequence.input_variable(len(tag_names), is_sparse=True)
    learner = C.optax_learner(model.parameters, optax.adam(LEARNING_RATE))
    trainer = C.Trainer(model, C.layers.crf_loss(model, tags), learner)
    inputs = model.find_by_name("characters"), model.find_by_name("words"), tags

    def train_batch(batch):
        trainer.train_minibatch(dict(zip(inputs, batch, strict=True)))
        return trainer.previous_minibatch_loss_average

    return train_batch


def pad_ids(sequences):
    """Return the padded ids, their mask and the lengths, as tensors."""
    import torch

    lengths = np.array(list(map(len, sequences)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = list(itertools.chain.from_iterable(sequences))
    return map(torch.from_numpy, (ids, mask, lengths))


def create_torch_crf(tag_names):
    """Return the parameters, and the summed loss as a function of ([batch, steps, tags], tag ids, mask, lengths)."""
    import torch

    def is_allowed(previous, tag):
        return not tag.startswith("I-") or previous[2:] == tag[2:]

    # The last row is for the start of a sequence.
    allowed = torch.tensor([[is_allowed(previous, tag) for tag in tag_names] for previous in [*tag_names, "O"]])
    weights, end = (torch.zeros(shape, requires_grad=True) for shape in (allowed.shape, len(tag_names)))

    def compute_loss(scores, tags, mask, lengths):
        transitions, last_steps = weights.masked_fill(~allowed, -torch.inf), (torch.arange(len(tags)), lengths - 1)
        previous = torch.nn.functional.pad(tags[:, :-1], (1, 0), value=len(tag_names))
        shifted = scores - scores.detach().amax(-1, keepdim=True)
        label_scores = shifted.gather(2, tags[..., None])[..., 0] + transitions[previous, tags]
        factors, incoming, states, totals = transitions[:-1].exp(), transitions[-1].exp(), [], []
        for emissions in shifted.exp().unbind(1):
            state = incoming * emissions
            totals.append(state.sum(-1, keepdim=True))
            states.append(state / totals[-1])
            incoming = states[-1] @ factors
        end_scores = (torch.stack(states, 1)[last_steps] @ end.exp()).log() - end[tags[last_steps]]
        return (torch.cat(totals, 1).log() - label_scores)[mask].sum() + end_scores.sum()

    return [weights, end], compute_loss


def create_torch_step(word_count, tag_names, mode):
    import torch
    from torch import nn

    embed_characters, embed_words = nn.Embedding(CHARACTER_COUNT, CHARACTER_SIZE), nn.Embedding(word_count, WORD_SIZE)
    character_lstm, run_character_lstm = create_torch_bilstm(mode, CHARACTER_SIZE, SPELLING_SIZE)
    word_lstm, run_word_lstm = create_torch_bilstm(mode, WORD_SIZE + 2 * SPELLING_SIZE, HIDDEN_SIZE)
    dense, dropout = nn.Linear(2 * HIDDEN_SIZE, len(tag_names)), nn.Dropout(DROPOUT_RATE)
    crf_parameters, compute_loss = create_torch_crf(tag_names)
    modules = nn.ModuleList([embed_characters, embed_words, character_lstm, word_lstm, dense])
    optimizer = torch.optim.Adam([*modules.parameters(), *crf_parameters], LEARNING_RATE, fused=True)

    def train_batch(batch):
        characters, _, word_lengths = pad_ids(list(itertools.chain.from_iterable(batch.characters)))
        (words, mask, lengths), (tags, _, _) = pad_ids(batch.words), pad_ids(batch.tags)
        forwards, backwards = run_character_lstm(embed_characters(characters), word_lengths).chunk(2, -1)
        spellings = [forwards[torch.arange(len(characters)), word_lengths - 1], backwards[:, 0]]
        rows = dropout(torch.cat([embed_words(words[mask]), *spellings], -1))
        hidden = run_word_lstm(rows.new_zeros(*mask.shape, rows.shape[1]).index_put_((mask,), rows), lengths)
        scores = rows.new_zeros(*mask.shape, len(tag_names)).index_put_((mask,), dense(dropout(hidden[mask])))
        loss = compute_loss(scores, tags, mask, lengths) / len(lengths)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return train_batch


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="holds atis.train.ctf, atis.test.ctf, query.wl and slots.wl")
    parser.add_argument("--epochs", type=int, help="instead of timing steps, train for so many epochs and print the F1")
    add_timing_options(parser)
    options = parser.parse_args()
    vocabulary, tag_names = ((options.directory / name).read_text().split() for name in ("query.wl", "slots.wl"))
    train, test = (read_sentences(options.directory / f"atis.{part}.ctf", vocabulary) for part in ("train", "test"))
    if options.epochs:
        report_slot_f1(len(vocabulary), tag_names, train, test, options.epochs)
        return
    order = np.random.default_rng(0).choice(len(train.words), (TIMED_BATCH_COUNT, BATCH_SIZE), replace=False)
    batches = [Sentences(*([column[index] for index in indices] for column in train)) for indices in order]
    factories = (functools.partial(each, len(vocabulary), tag_names) for each in (create_our_step, create_torch_step))
    compare_toolkits(options, *factories, batches)


if __name__ == "__main__":
    main()
