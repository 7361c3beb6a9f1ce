"""Tiny models, tokenizers and data, made on the spot."""

import random

import datasets
import tokenizers
import transformers

WORDS = "the a cat dog bird sat ran flew on under mat tree good bad".split()


def sentences(count, seed=0):
    chooser = random.Random(seed)
    return [" ".join(chooser.choices(WORDS, k=chooser.randint(3, 6))) for _ in range(count)]


def tokenizer():
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[EOS]", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", eos_token="[EOS]"
    )


SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def bert_config(**options):
    return transformers.BertConfig(**SIZES, **options)


def llama(folder):
    """Saved and loaded, since TRL builds its reference model from the model's path."""
    config = transformers.LlamaConfig(**SIZES, eos_token_id=2, bos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    return transformers.LlamaForCausalLM.from_pretrained(folder / "llama")


def encoder_folder(folder):
    transformers.BertModel(bert_config()).save_pretrained(folder / "bert")
    tokenizer().save_pretrained(folder / "bert")
    return str(folder / "bert")


def labelled(count, seed=0):
    texts = sentences(count, seed)
    return datasets.Dataset.from_dict({"text": texts, "label": [i % 3 for i in range(count)]})


def tokenized(count, seed=0):
    encode = tokenizer()
    return labelled(count, seed).map(lambda row: encode(row["text"]))


def arguments(cls, **options):
    defaults = {
        "output_dir": "out",
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 2,
        "report_to": ["tensorboard"],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return cls(**defaults | options)
