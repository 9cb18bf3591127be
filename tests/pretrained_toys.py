"""Tiny Hugging Face models of each kind, built from a config, with items for them."""

import numpy as np
import torch
import transformers as hf
from fastai.data.block import DataBlock
from fastai.data.transforms import IndexSplitter

from fastai_varlen.all import DictBlock

LENGTHS = [5, 19, 8, 23, 1, 12, 30, 9, 14, 7, 21, 10]
N_TOKENS, N_CLASSES = 40, 3
QUIET = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIZES["initializer_range"] = 0.3  # large enough that a leak of padding shows


def bert(head=hf.BertForSequenceClassification, config=hf.BertConfig, **settings):
    return head(config(**{"vocab_size": N_TOKENS, "num_labels": N_CLASSES} | SIZES | QUIET | settings))


def gpt2(head=hf.GPT2LMHeadModel, **settings):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return head(
        hf.GPT2Config(**{"vocab_size": N_TOKENS, "bos_token_id": 0, "eos_token_id": 0} | sizes | quiet | settings)
    )


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=N_TOKENS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def wav2vec2(head=hf.Wav2Vec2ForCTC, **settings):
    convs = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 4}
    rates = [
        "hidden_dropout",
        "activation_dropout",
        "attention_dropout",
        "final_dropout",
        "layerdrop",
        "mask_time_prob",
    ]
    others = {"vocab_size": 6, "num_labels": N_CLASSES, "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8}
    return head(hf.Wav2Vec2Config(**convs | SIZES | dict.fromkeys(rates, 0.0) | others | settings))


def tokens(n, high=N_TOKENS, low=3):
    return np.random.default_rng([n, high]).integers(low, high, n).tolist()


def wave(n):
    return np.random.default_rng(n).normal(0.3, 1, 100 + 37 * n).astype("f4")


def sentence(n):
    return {"input_ids": tokens(n), "labels": n % N_CLASSES}


def tagged(n):
    return {"input_ids": tokens(n), "labels": [-100 if at % 4 == 3 else tag for at, tag in enumerate(tokens(n, 3, 0))]}


def text(n):
    return {"input_ids": tokens(n), "labels": tokens(n)}


def pair(n):
    return {"input_ids": tokens(n), "labels": tokens(n * 7 % 11 + 1)}


def clip(n):
    return {"input_values": wave(n), "labels": n % N_CLASSES}


def speech(n):
    return {"input_values": wave(n), "labels": tokens(n % 4 + 1, 6, 1)}


KINDS = {
    "sequence classification": (bert, sentence),
    "token classification": (lambda: bert(hf.BertForTokenClassification), tagged),
    "causal": (gpt2, text),
    "sequence to sequence": (t5, pair),
    "audio classification": (lambda: wav2vec2(hf.Wav2Vec2ForSequenceClassification), clip),
    "ctc": (wav2vec2, speech),
}


def pad_keys(make):
    """Each is padded with 0, which for labels is a common mistake."""
    return {name: 0 for name, entry in make(1).items() if np.ndim(entry) and not isinstance(entry, str)}


def loaders(make, side="right", lengths=LENGTHS, n_valid=6, **kwargs):
    block = DictBlock(pad_keys=pad_keys(make), side=side)
    dblock = DataBlock(block, get_x=make, splitter=IndexSplitter(range(n_valid)))
    return dblock.dataloaders(lengths, **{"bs": 6, "seed": 0} | kwargs)


def alone(model, item):
    return model(**{name: torch.as_tensor(np.asarray(entry))[None] for name, entry in item.items()})


def n_targets(model, item):
    labels = np.atleast_1d(item["labels"])
    if "input_values" in item or labels.dtype.kind == "f":
        return 1
    return int((labels[type(model).__name__.endswith(("LMHeadModel", "CausalLM", "Bigrams")) :] != -100).sum())


def mean_loss(model, items):
    """The model's own loss, worked out item by item."""
    counts = [n_targets(model, item) for item in items]
    return sum(alone(model, item).loss * n for item, n in zip(items, counts) if n) / sum(counts)


# Small sizes under each name that a config may have for them. Windows are shorter than the items.
SMALL = {
    16: "hidden_size d_model n_embd emb_dim dim embedding_size intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim "
    "ffn_dim hidden_dim word_embed_proj_dim pooler_hidden_size d_inner output_hidden_size input_embedding_size "
    "output_embedding_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_key_value_heads "
    "block_size",
    8: "head_dim d_kv d_head",
    4: "sliding_window local_attention attention_window",
    N_TOKENS: "vocab_size",
    1: "num_random_blocks",
    0.3: "initializer_range init_std",
}


def tiny(family, head, **settings):
    """A random model of that `model_type`, with the head of `AutoModelFor{head}`."""
    known = hf.AutoConfig.for_model(family).to_dict()
    sizes = {name: size for size, names in SMALL.items() for name in names.split() if name in known}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
    config = hf.AutoConfig.for_model(family, **sizes | ids | {"num_labels": N_CLASSES} | settings)
    model = getattr(hf, f"AutoModelFor{head}").from_config(config).eval()
    with torch.no_grad():
        model.get_input_embeddings().weight[1].normal_()  # in a trained model, the padding's row is not zero
    return model


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(N_TOKENS - 5))]


def tokenizer(**settings):
    return hf.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)}, **settings)


def words(n):
    return " ".join(WORDS[at] for at in tokens(n, low=5))
