import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import hookbus
from hookbus.testing import Task
from support.rigs import transformers_rig
from support.runs import steps, stream, train, values


def test_a_language_models_step_loss_is_the_one_the_trainer_computes(tmp_path):
    """Its loss is normalised by tokens across the window, and the last window is short."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, n_positions=8))
    data = [
        {"input_ids": ids, "labels": ids.masked_fill(ids < 6, -100)}
        for ids in torch.randint(20, (20, 8))
    ]
    args = TrainingArguments(
        str(tmp_path),
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
    )
    with hookbus.Bus(strict=True) as bus:
        trainer = bus.wrap(Trainer(model, args, train_dataset=data))
        trainer.train()
    logs = trainer.state.log_history[:-1]
    assert values(bus, "train/loss") == pytest.approx([log["loss"] for log in logs], rel=1e-4)
    assert values(bus, "optim/lr/group0") == pytest.approx([log["learning_rate"] for log in logs])


def test_several_datasets_metrics_and_predict(tmp_path):
    rig = transformers_rig(task := Task(), tmp_path, eval_strategy="steps", eval_steps=8)
    held_out = task.val_loader.dataset
    rig.trainer.eval_dataset = {"a": held_out, "b": torch.utils.data.Subset(held_out, range(8))}
    rig.trainer.compute_metrics = lambda result: {"count": len(result.label_ids)}
    with hookbus.Bus(strict=True) as bus:
        bus.wrap(rig.trainer).train()
        result = rig.trainer.predict(held_out)
    found = stream(bus)
    assert (found["val/count/a"], found["val/count/b"]) == ([(8, 20), (16, 20)], [(8, 8), (16, 8)])
    assert found["test/loss"] == [(16, result.metrics["test_loss"])]


def test_resuming_in_mid_epoch_repeats_the_steps_after_the_checkpoint(tmp_path):
    first = train(transformers_rig(Task(), tmp_path, save_strategy="steps", save_steps=5))
    rig = transformers_rig(Task(), tmp_path)
    rig.fit = lambda: rig.trainer.train(str(tmp_path / "trainer" / "checkpoint-10"))
    bus = train(rig, resume=first.path)
    assert steps(bus, "train/loss") == [*range(1, 17), *range(11, 17)]
    assert values(bus, "epoch")[16:] == [1] * 6


def test_a_checkpoint_keeps_the_runs_step_in_a_new_run(tmp_path):
    rig = transformers_rig(Task(), tmp_path, save_strategy="epoch", num_train_epochs=1)
    rig.fit = lambda: [rig.trainer.train() for _ in range(2)]
    train(rig)
    again = transformers_rig(Task(), tmp_path)
    again.fit = lambda: again.trainer.train(resume_from_checkpoint=True)
    assert steps(train(again), "train/loss") == list(range(17, 25))


class AddsToLogs(Trainer):
    def log(self, logs, *args):
        super().log({**logs, "eval_f1": 0.25} if "eval_loss" in logs else logs, *args)


class LogsByItself(Trainer):
    def evaluate(self, *args, **kwargs):
        metrics = self.evaluation_loop(self.get_eval_dataloader(), "Evaluation").metrics
        self.log({**metrics, "eval_f1": 0.25})
        return metrics


class LogsAgain(Trainer):
    def evaluate(self, *args, **kwargs):
        metrics = super().evaluate(*args, **kwargs)
        self.log({"f1": 0.25})
        return metrics


class OnlyReturns(Trainer):
    def evaluate(self, *args, **kwargs):
        return {**super().evaluate(*args, **kwargs), "eval_f1": 0.25}


@pytest.mark.parametrize("cls", [AddsToLogs, LogsByItself, LogsAgain, OnlyReturns])
def test_what_a_subclass_adds_to_an_evaluation_arrives_once(cls, tmp_path):
    rig = transformers_rig(Task(), tmp_path)
    rig.trainer.__class__ = cls
    rig.fit = lambda: (rig.trainer.train(), rig.trainer.evaluate())
    bus = train(rig)
    assert steps(bus, "val/f1") == steps(bus, "val/loss") == [8, 16, 16]


def test_the_trainers_own_figures_and_settings_arrive(tmp_path):
    options = {"logging_steps": 4, "max_grad_norm": 0.01, "seed": 7, "run_name": "named"}
    rig = transformers_rig(Task(), tmp_path, own_optimizer=False, **options)
    with hookbus.Bus(strict=True) as bus:
        bus.log_params({"before": "the wrap"})
        result = bus.wrap(rig.trainer).train()
        rig.trainer.log({"score": 2.0, "test_score": 3.0})
    run, logs = hookbus.read_run(bus.path), rig.trainer.state.log_history
    for ours, theirs in {"grad/norm": "grad_norm", "train/loss_interval": "loss"}.items():
        assert stream(bus)[ours] == [(log["step"], log[theirs]) for log in logs if theirs in log]
    assert values(bus, "train/loss_overall") == [result.training_loss]
    assert values(bus, "train/runtime") == [result.metrics["train_runtime"]]
    assert (values(bus, "train/score"), values(bus, "test/score")) == ([2.0], [3.0])
    assert steps(bus, "optim/lr") == list(range(1, 17))
    assert (run.name, run.params["seed"], run.params["before"]) == ("named", 7, "the wrap")


def test_a_value_that_is_logged_inside_the_step_sits_on_that_step(tmp_path):
    class Chatty(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            if model.training:
                self.log({"part": float(self.state.global_step + 1)})
            return super().compute_loss(model, *args, **kwargs)

    rig = transformers_rig(Task(accumulate=2), tmp_path)
    rig.trainer.__class__ = Chatty
    bus = train(rig)
    assert steps(bus, "train/part") == values(bus, "train/part") == sorted([*range(1, 9)] * 2)
    assert steps(bus, "train/loss") == list(range(1, 9))


def test_a_retry_with_a_smaller_batch_is_no_fit_of_its_own(tmp_path):
    class Small(Task):
        def loss(self, scores, labels):
            if len(labels) > 6 and scores.requires_grad:
                raise RuntimeError("CUDA out of memory.")
            return super().loss(scores, labels)

    bus = train(transformers_rig(Small(), tmp_path, auto_find_batch_size=True), "log_model")
    run = hookbus.read_run(bus.path)
    sizes = {name: value for name, value in run.params.items() if "train_batch_size" in name}
    assert (run.params["fit1/batch_size"], sizes) == (6, {"per_device_train_batch_size": 6})
    assert "fit2/batch_size" not in run.params
    assert [record.step for record in run.media if record.kind == "model"] == [22]
    assert (set(values(bus, "epoch")), run.status) == ({0, 1}, "finished")
