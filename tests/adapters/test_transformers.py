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
