"""TRL's trainers, combined with zerod's as the manual says."""

import dataclasses
import math

import datasets
import pytest
import tokenizers
import transformers
import trl

import zerod.hf
from hf_trainers import config_of, logged
from llamas import VOCABULARY, make_model

pytestmark = pytest.mark.usefixtures("fresh_hf_state")
EITHER_ORDER = pytest.mark.parametrize("order", [1, -1], ids=["zerod-first", "zerod-last"])


def combine(own, other, order):
    return type("Combined", (own, other)[::order], {"__module__": __name__})


class Arguments(zerod.hf.TrainingArguments, trl.DPOConfig):
    pass


@dataclasses.dataclass
class SlowSeq2Seq(transformers.Seq2SeqTrainingArguments):
    learning_rate: float = 1e-7


@EITHER_ORDER
@pytest.mark.parametrize("decorate", [dataclasses.dataclass, lambda kind: kind])
@pytest.mark.parametrize(
    "own, other",
    [
        (zerod.hf.TrainingArguments, trl.SFTConfig),
        (zerod.hf.TrainingArguments, trl.DPOConfig),
        (zerod.hf.TrainingArguments, trl.GRPOConfig),
        (zerod.hf.Seq2SeqTrainingArguments, SlowSeq2Seq),
    ],
)
def test_the_other_librarys_defaults_stay(tmp_path, own, other, decorate, order):
    kind = decorate(combine(own, other, order))
    expected = other(str(tmp_path), use_cpu=True).to_dict() | {"deepspeed": config_of(2)}
    assert kind(str(tmp_path), use_cpu=True, deepspeed=config_of(2)).to_dict() == expected


def make_dpo(out, order, stage, **more):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="3")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )
    row = {"prompt": "4 5 6", "chosen": " 7 8 9" * 6 + " ", "rejected": " 43 55 64" * 5 + " "}
    rows = datasets.Dataset.from_list([row] * 2)
    make_model(initializer_range=0.5).save_pretrained(out / "base")
    options = {"use_cpu": True, "bf16": True, "optim": "adamw_torch", "report_to": "none"}
    options |= {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = Arguments(str(out), deepspeed=config_of(stage), **options, **more)
    return combine(zerod.hf.Trainer, trl.DPOTrainer, order)(
        str(out / "base"),
        args=arguments,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
    )


@pytest.mark.parametrize(
    "order, stage, precomputes", [(1, 2, False), (-1, 2, True), (-1, 3, False), (1, 3, True)]
)
def test_dpo_in_bf16_starts_with_a_policy_that_equals_its_reference(
    tmp_path, order, stage, precomputes
):
    trainer = make_dpo(tmp_path, order, stage, precompute_ref_log_probs=precomputes)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    trainer.train()
    assert logged(trainer, "loss") == pytest.approx([math.log(2)], abs=1e-6)
