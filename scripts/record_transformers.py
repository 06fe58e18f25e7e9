"""Records what `transformers` computes, for tests/pretrained. Run it with a Python that has PyTorch and transformers.

It saves tiny random models of each supported architecture with their outputs, and some outputs of two real models.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "tests" / "pretrained" / "recorded"
TOKEN_IDS = [[3, 1, 4, 1, 5, 9, 2, 6], [7], [2, 10, 8]]
SENTENCES = ["Ragged sequences need no masks.", "The quick brown fox jumps over the lazy dog, and then it", "Hello"]
NEW_TOKEN_COUNT = 20


def create_tiny_models():
    bert = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 16}
    bert |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    distilbert = {"vocab_size": 11, "dim": 8, "hidden_dim": 12, "max_position_embeddings": 16}
    distilbert |= {"n_layers": 2, "n_heads": 2}
    gpt2 = {"vocab_size": 11, "n_embd": 8, "n_positions": 16, "n_layer": 2, "n_head": 2}
    gpt2 |= {"bos_token_id": 0, "eos_token_id": 0}
    untied = {"tie_word_embeddings": False, "n_inner": 12, "activation_function": "relu", "layer_norm_epsilon": 0.1}
    return {
        "bert": transformers.BertModel(transformers.BertConfig(**bert)),
        "bert-with-head": transformers.BertForMaskedLM(transformers.BertConfig(**bert, layer_norm_eps=0.1)),
        "distilbert": transformers.DistilBertModel(transformers.DistilBertConfig(**distilbert)),
        "distilbert-with-head": transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**distilbert)),
        "gpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**gpt2)),
        "gpt2-untied": transformers.GPT2LMHeadModel(transformers.GPT2Config(**gpt2, **untied)),
    }


def compute_output(model, token_ids):
    module = model if model.config.model_type == "gpt2" else model.base_model
    return module.eval()(torch.tensor([token_ids]))[0][0].numpy()


def record_tiny_models():
    for name, model in create_tiny_models().items():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
        model.save_pretrained(OUTPUT_DIRECTORY / name)
        (OUTPUT_DIRECTORY / name / "generation_config.json").unlink(missing_ok=True)
        outputs = np.concatenate([compute_output(model, each) for each in TOKEN_IDS])
        yield name, {"token_ids": TOKEN_IDS, "outputs": outputs.astype(float).round(6).tolist()}


def record_real_model(name, model_class):
    model, tokenizer = model_class.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    token_ids = tokenizer(SENTENCES)["input_ids"]
    outputs = np.concatenate([compute_output(model, each) for each in token_ids])
    stride = outputs.shape[1] // 12
    record = {"token_ids": token_ids, "stride": stride, "outputs": outputs[:, ::stride].astype(float).round(5).tolist()}
    if model.can_generate():
        options = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        sequences = [model.generate(torch.tensor([each]), **options)[0] for each in token_ids]
        record["greedy"] = [each[-NEW_TOKEN_COUNT:].tolist() for each in sequences]
    return name, record


@torch.no_grad()
def main():
    torch.manual_seed(0)
    records = [
        *record_tiny_models(),
        record_real_model("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
        record_real_model("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    ]
    (OUTPUT_DIRECTORY / "outputs.json").write_text(json.dumps(dict(records)) + "\n")


if __name__ == "__main__":
    main()
