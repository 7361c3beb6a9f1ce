"""The stock trainers on `datasets`, and the libraries that subclass them."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

import hookbus
from parity import native, tiny
from parity.check import check


def train(trainer, *plugins, then=None, faults=()):
    with hookbus.Bus(plugins=[hookbus.LogModel(), *plugins]) as bus:
        bus.wrap(trainer).train()
        updates = trainer.state.global_step
        if then:
            then()
    run = check(bus, native.read("out"), updates, same_steps=True, faults=faults)
    assert run.scalars["train/loss"].steps == list(range(1, updates + 1))
    return run


def logged_model(run):
    (record,) = (each for each in run.media if each.kind == "model")
    return torch.load(record.path / "model.pth", weights_only=False)


def classifier(model=None, eval_dataset=None, **options):
    labels = dict(enumerate(["cat", "dog", "bird"]))
    model = model or transformers.BertForSequenceClassification(tiny.bert_config(id2label=labels))

    def scores(result):
        right = result.predictions.argmax(1) == result.label_ids
        recall = np.array([right[result.label_ids == label].mean() for label in labels])
        return {"accuracy": right.mean(), "recall": recall.tolist()}

    return transformers.Trainer(
        model,
        tiny.arguments(transformers.TrainingArguments, **options),
        train_dataset=tiny.tokenized(22),
        eval_dataset=eval_dataset or tiny.tokenized(10, seed=1),
        processing_class=tiny.tokenizer(),
        compute_metrics=scores,
    )


def test_the_stock_trainer():
    trainer = classifier(
        run_name="tiny-bert", gradient_accumulation_steps=2, include_num_input_tokens_seen="all"
    )

    def afterwards():
        trainer.evaluate()
        trainer.log({"judge_score": 0.25})

    run = train(trainer, hookbus.Watch(2), hookbus.Predictions(), "throughput", then=afterwards)
    assert run.name == "tiny-bert"
    assert run.scalars["val/loss"].steps == run.scalars["val/recall/dog"].steps == [3, 6, 6]
    assert run.scalars["grad/norm"].steps == [2, 4, 6]
    assert not {"train/grad_norm", "train/learning_rate"} & run.scalars.keys()


def test_several_sets_keep_their_names_as_they_are_rebuilt():
    sets = {"news": tiny.tokenized(6, seed=1), "web": tiny.tokenized(9, seed=2)}
    trainer = classifier(eval_dataset=datasets.DatasetDict(sets))

    def afterwards():
        for seed in (3, 4, 3):
            trainer.evaluate(tiny.tokenized(9, seed), metric_key_prefix="test")

    with hookbus.Bus() as bus:
        bus.wrap(trainer).train()
        afterwards()
    scalars = hookbus.read_run(bus.path).scalars
    losses = {name: each.steps for name, each in scalars.items() if "/loss" in name}
    assert {name: steps for name, steps in losses.items() if not name.startswith("train")} == {
        "val/loss/news": [6, 12],
        "val/loss/web": [6, 12],
        "test/loss": [12, 12],
        "test/loss/1": [12],
    }


def test_a_streamed_dataset():
    trainer = classifier(max_steps=6, eval_strategy="steps", eval_steps=2)
    trainer.train_dataset = trainer.train_dataset.to_iterable_dataset()
    trainer.eval_dataset = trainer.eval_dataset.to_iterable_dataset()
    assert train(trainer).scalars["val/loss"].steps == [2, 4, 6]


def test_seq2seq_with_generation():
    encode = tiny.tokenizer()
    sizes = {"vocab_size": 20, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0, eos_token_id=2)
    model = transformers.T5ForConditionalGeneration(config)

    def pairs(count, seed):
        rows = tiny.labelled(count, seed).remove_columns("label")
        return rows.map(lambda row: encode(row["text"], text_target=row["text"]))

    trainer = transformers.Seq2SeqTrainer(
        model,
        tiny.arguments(transformers.Seq2SeqTrainingArguments, predict_with_generate=True),
        transformers.DataCollatorForSeq2Seq(encode, model),
        pairs(12, 0),
        pairs(6, 1),
        encode,
        compute_metrics=lambda result: {"length": (result.predictions > 0).sum(1).mean()},
    )
    assert train(trainer).scalars["val/length"].steps == [3, 6]


@pytest.mark.parametrize("load_best", [False, True])
def test_peft_with_a_best_checkpoint(load_best):
    base = transformers.BertForSequenceClassification(tiny.bert_config(num_labels=3))
    base.save_pretrained("base")
    base = type(base).from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))

    class FirstIsBest(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_rank"] = -state.global_step

    options = {"metric_for_best_model": "rank", "load_best_model_at_end": load_best}
    trainer = classifier(model, save_strategy="epoch", learning_rate=0.05, **options)
    trainer.add_callback(FirstIsBest())
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    run = train(trainer)

    def restored(step):
        fresh = type(base).from_pretrained("base")
        return peft.PeftModel.from_pretrained(fresh, f"out/checkpoint-{step}").eval()

    ids = torch.tensor([[3, 4, 5]])
    best, final = restored(6)(ids).logits, restored(12)(ids).logits
    assert not torch.allclose(best, final)
    assert torch.allclose(logged_model(run)(ids).logits, best)
    assert torch.allclose(model.eval()(ids).logits, best if load_best else final)
    if not load_best:
        assert trainable == {name for name, p in model.named_parameters() if p.requires_grad}
    assert run.params["peft_config.default.r"] == 2


def test_trl_sft(tmp_path):
    trainer = trl.SFTTrainer(
        tiny.llama(tmp_path),
        tiny.arguments(trl.SFTConfig),
        train_dataset=tiny.labelled(16).remove_columns("label"),
        eval_dataset=tiny.labelled(6, 1).remove_columns("label"),
        processing_class=tiny.tokenizer(),
    )
    run = train(trainer, then=lambda: trainer.evaluate(tiny.labelled(6, 1).remove_columns("label")))
    assert run.scalars["val/mean_token_accuracy"].steps == [4, 8, 8]
    ids = torch.tensor([[3, 4, 5]])
    assert torch.allclose(logged_model(run)(ids).logits, trainer.model.eval()(ids).logits)


def test_trl_dpo(tmp_path):
    def preferences(count, seed):
        columns = enumerate(("prompt", "chosen", "rejected"))
        return datasets.Dataset.from_dict(
            {name: [f" {s}" for s in tiny.sentences(count, seed + i)] for i, name in columns}
        )

    trainer = trl.DPOTrainer(
        tiny.llama(tmp_path),
        args=tiny.arguments(trl.DPOConfig, learning_rate=0.01),
        train_dataset=preferences(16, 0),
        eval_dataset=preferences(6, 5),
        processing_class=tiny.tokenizer(),
    )
    assert train(trainer).scalars["val/rewards/margins"].steps == [4, 8]


def test_trl_grpo(tmp_path):
    def cats(completions, **_):
        return [float(text.count("cat") + len(text) / 10) for text in completions]

    trainer = trl.GRPOTrainer(
        tiny.llama(tmp_path),
        cats,
        tiny.arguments(trl.GRPOConfig, num_generations=2, max_completion_length=5),
        datasets.Dataset.from_dict({"prompt": tiny.sentences(4)}),
        datasets.Dataset.from_dict({"prompt": tiny.sentences(2, 1)}),
        tiny.tokenizer(),
    )
    assert train(trainer).scalars["val/reward"].steps == [2, 4]


def test_sentence_transformers(tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    def pairs(count, seed):
        columns = {"a": tiny.sentences(count, seed), "b": tiny.sentences(count, seed + 1)}
        return datasets.Dataset.from_dict(columns)

    model = st.SentenceTransformer(tiny.encoder_folder(tmp_path), local_files_only=True)
    held_out = pairs(6, 7)
    options = {"save_strategy": "epoch", "metric_for_best_model": "eval_x_loss"}
    trainer = st.SentenceTransformerTrainer(
        model,
        tiny.arguments(st.SentenceTransformerTrainingArguments, **options),
        pairs(16, 0),
        {"x": pairs(6, 2), "y": pairs(6, 4)},
        losses.MultipleNegativesRankingLoss(model),
        evaluation.EmbeddingSimilarityEvaluator(
            list(held_out["a"]), list(held_out["b"]), [0.1, 0.9, 0.3, 0.5, 0.2, 0.7], name="sts"
        ),
    )
    run = train(trainer)
    assert run.scalars["val/sts_pearson_cosine"].steps == run.scalars["val/loss/y"].steps == [4, 8]
    best = st.SentenceTransformer(trainer.state.best_model_checkpoint, local_files_only=True)
    assert np.allclose(logged_model(run).encode("the cat"), best.encode("the cat"), atol=1e-6)


def test_setfit(tmp_path):
    import sentence_transformers as st
    import setfit
    from sklearn.linear_model import LogisticRegression

    body = st.SentenceTransformer(tiny.encoder_folder(tmp_path), local_files_only=True)
    options = {"eval_strategy": "steps", "eval_steps": 3, "logging_steps": 2, "save_strategy": "no"}
    outer = setfit.Trainer(
        setfit.SetFitModel(body, LogisticRegression()),
        setfit.TrainingArguments("out", 4, max_steps=6, report_to=["tensorboard"], **options),
        tiny.labelled(9),
        tiny.labelled(6, 1),
    )
    with hookbus.Bus() as bus:
        bus.wrap(outer.st_trainer)
        outer.train()
    found = native.read("out")
    found.params = dict.fromkeys(found.params, native.OBJECT)  # It stores each one's repr.
    run = check(bus, found, 6, same_steps=True)
    assert (run.params["batch_size"], run.params["margin"]) == ([4, 4], 0.25)
    assert run.scalars["val/loss/embedding"].steps == [3, 6]
