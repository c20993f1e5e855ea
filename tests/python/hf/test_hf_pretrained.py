"""zerod.hf.from_pretrained against the from_pretrained of transformers."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import zerod
import zerod.hf
from llamas import make_model
from models import stage3
from oracle import assert_same
from zerod._compat.transformers import pretrained
from zerod._compat.transformers.unread import UnreadTensor
from zerod._model.lazy import backing_of
from zerod._weights import from_files

WIDE = {"hidden_size": 128, "num_hidden_layers": 1}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
IDS = torch.arange(1, 7)[None]


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def load_both(kind, path, **options):
    """Returns zerod's model, having compared all its tensors, their dtypes and their ties."""
    torch.manual_seed(5)
    expected = kind.from_pretrained(path, **options)
    torch.manual_seed(5)
    model = zerod.hf.from_pretrained(kind, path, **options)
    assert type(model) is type(expected) and not model.training
    assert model.config.to_dict() == expected.config.to_dict()
    got, wanted = tensors_of(model), tensors_of(expected)
    assert list(got) == list(wanted)  # A tied tensor is listed once.
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert torch.equal(got[name], tensor), name
    return model


def save_t5(path):
    """Like Flan-T5, its file has a head of its own, though the class ties the head."""
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2
    )
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(96, 64))
    model.save_pretrained(path)
    return config


def test_a_head_that_the_file_keeps_separate_is_not_tied(attach, tmp_path):
    save_t5(tmp_path)
    kind = transformers.AutoModelForSeq2SeqLM
    model = load_both(kind, tmp_path)
    assert model.lm_head.weight is not model.shared.weight
    expected = kind.from_pretrained(tmp_path)(input_ids=IDS, labels=IDS).logits
    assert torch.equal(attach(model, stage3())(input_ids=IDS, labels=IDS).logits, expected)

    half = load_both(kind, tmp_path, dtype=torch.float16)
    assert half.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


def test_load_safetensors_refuses_to_tie_what_differs(tmp_path):
    config = save_t5(tmp_path)
    with zerod.zero.Init():
        model = transformers.T5ForConditionalGeneration(config)
    with pytest.raises(zerod.CheckpointError, match=r"ties lm_head\.weight to shared\.weight"):
        zerod.zero.load_safetensors(model, tmp_path)


@pytest.mark.parametrize("dtype", ["auto", torch.bfloat16])
@pytest.mark.parametrize(
    "family, more",
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt_neox", {}),  # Its head is renamed.
        ("mixtral", {"num_local_experts": 2}),  # Its experts are renamed, stacked and joined.
        (
            "glm4_moe",
            EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 0},
        ),  # An fp32 bias.
    ],
)
def test_large_weights_are_not_read_until_they_are_used(tmp_path, monkeypatch, family, more, dtype):
    make_model(family, **WIDE, **more).save_pretrained(tmp_path, max_shard_size="100KB")
    with monkeypatch.context() as patch:
        patch.setattr(from_files, "_read", lambda *arguments: pytest.fail(f"read {arguments}"))
        model = zerod.hf.from_pretrained(AutoModelForCausalLM, tmp_path, dtype=dtype)
    assert all(backing_of(p) is not None for p in model.parameters() if p.numel() >= 4096)
    load_both(AutoModelForCausalLM, tmp_path, dtype=dtype)


def test_files_that_must_not_be_mapped_are_read_a_tensor_at_a_time(tmp_path, monkeypatch):
    def open_unmapped(path, *arguments, **options):
        file = safe_open(path, *arguments, **options)
        assert str(path) not in Path("/proc/self/maps").read_text()
        return file

    make_model("mixtral", **WIDE, num_local_experts=2).save_pretrained(tmp_path)
    for module in (pretrained, from_files):
        monkeypatch.setattr(module, "safe_open", open_unmapped)
    model = load_both(AutoModelForCausalLM, tmp_path, disable_mmap=True, dtype=torch.bfloat16)
    assert all(backing_of(p) is not None for p in model.parameters() if p.numel() >= 4096)


def test_the_usual_arguments_are_taken(tmp_path):
    kind = AutoModelForSequenceClassification
    make_model(**WIDE).save_pretrained(tmp_path / "body")
    headed = load_both(kind, tmp_path / "body", num_labels=40, attn_implementation="eager")
    _, report = zerod.hf.from_pretrained(kind, tmp_path / "body", output_loading_info=True)
    assert set(report["missing_keys"]) == {"score.weight"}

    headed.save_pretrained(tmp_path / "headed", variant="old")
    options = {"subfolder": "headed", "variant": "old", "use_safetensors": True, "device_map": None}
    again = load_both(kind, tmp_path, num_labels=3, ignore_mismatched_sizes=True, **options)
    assert again.score.weight.shape == (3, 128)
    load_both(transformers.LlamaModel, tmp_path / "body", torch_dtype=torch.bfloat16)


def test_an_adapters_folder_and_a_file_of_torch_save(tmp_path, caplog):
    make_model(**WIDE).save_pretrained(base := tmp_path / "base")
    lora = peft.LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    load_both(AutoModelForCausalLM, tmp_path / "adapter")
    assert "loaded whole" not in caplog.text

    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert_same(load_both(AutoModelForCausalLM, base).state_dict(), make_model(**WIDE).state_dict())
    assert "loaded whole" in caplog.text


def test_placing_is_refused(tmp_path):
    make_model().save_pretrained(tmp_path)
    with pytest.raises(zerod.ConfigError, match="does not take device_map="):
        zerod.hf.from_pretrained(AutoModelForCausalLM, tmp_path, device_map="auto")


def test_a_quantized_model_is_loaded_as_usual(tmp_path):
    make_model(**WIDE).save_pretrained(tmp_path)
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    model = zerod.hf.from_pretrained(AutoModelForCausalLM, tmp_path, **options)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert model.is_loaded_in_4bit
    assert torch.equal(model(IDS).logits, expected(IDS).logits)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.chunk(3, dim=1)[1],
        lambda x: x.split([1, 3])[1].to("cpu", torch.bfloat16),
        lambda x: x.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
        lambda x: torch.cat([torch.stack([x, x.flip(0)]), torch.ones(1, 4, 6)]).mT.contiguous(),
        lambda x: x[torch.tensor([2, 0])],
    ],
)
def test_a_conversion_that_is_put_off_gives_the_same_values(convert):
    values = torch.arange(24.0).view(4, 6)
    unread = UnreadTensor.make(values, values.clone)
    converted, expected = convert(unread), convert(values)
    assert (converted.shape, converted.dtype) == (expected.shape, expected.dtype)
    read = converted.read()
    assert torch.equal(read, expected) and read.untyped_storage().nbytes() == read.nbytes


def test_a_conversion_that_cannot_be_put_off_runs_at_once_or_is_refused():
    values = torch.arange(4.0)
    unread = UnreadTensor.make(values, values.clone)
    assert unread.sum().item() == 6 and torch.equal(torch.empty(4).copy_(unread), values)
    with pytest.raises(zerod.CheckpointError, match="in place"):
        unread.mul_(2)
