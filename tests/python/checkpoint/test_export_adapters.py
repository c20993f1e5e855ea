"""`zeroctl export` of a model with a peft adapter, judged by what peft and transformers load."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import remote
from checkpoint_files import names_in, rewrite_manifest
from llamas import make_model
from models import stage3
from oracle import make_config
from processes import BIN, eventually, run, together

IDS = torch.arange(12)[None]
SIZES = {"vocab_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
CONFIGS = {
    "gpt2": GPT2Config(**SIZES, n_positions=16, bos_token_id=0, eos_token_id=0),
    "llama": LlamaConfig(**SIZES, intermediate_size=24),
    "tied": LlamaConfig(**SIZES, intermediate_size=24, tie_word_embeddings=True),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Has a pretrained model under each name of CONFIGS."""
    directory = tmp_path_factory.mktemp("bases")
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        AutoModelForCausalLM.from_config(config).save_pretrained(directory / name)
    return directory


def load(path, **options):
    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def lora(**settings):
    defaults = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"]}
    return peft.LoraConfig(**defaults | {"init_lora_weights": False} | settings)


def trained(attach, model, config=None):
    engine = attach(model, config)
    engine.backward(engine(input_ids=IDS, labels=IDS).loss)
    engine.step()
    return engine


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def export(*arguments):
    result = run(BIN / "zeroctl", "export", *arguments)
    assert result.returncode == 0, result.stderr


def refusal(checkpoint, *flags):
    result = run(BIN / "zeroctl", "export", checkpoint, checkpoint / "refused", *flags)
    assert result.returncode == 1 and not list(checkpoint.glob("refused/*"))
    return result.stderr


MERGEABLE = {
    "plain": ("llama", {"task_type": "CAUSAL_LM"}),
    "transposed": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
    "scales": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"up_proj": 3}, "alpha_pattern": {"q_proj": 1}},
    ),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "copy of a tied head": ("tied", {"modules_to_save": ["lm_head"]}),
}


@pytest.mark.filterwarnings("ignore:.*(tie|save_embedding_layers)")
@pytest.mark.parametrize("case", MERGEABLE)
def test_the_adapter_and_the_merged_model_compute_what_was_trained(attach, bases, tmp_path, case):
    base, settings = MERGEABLE[case]
    model = peft.get_peft_model(load(bases / base), lora(**settings))
    trained(attach, model).save_checkpoint(tmp_path)
    expected, out = logits(model), tmp_path / "out"
    assert not torch.allclose(logits(load(bases / base)), expected, atol=1e-3)

    export(tmp_path, out, "--max-shard-size", "100")
    assert names_in(out) == ["adapter_config.json", "adapter_model.safetensors"]
    adapted = peft.AutoPeftModel if case != "plain" else peft.AutoPeftModelForCausalLM
    torch.testing.assert_close(logits(adapted.from_pretrained(out)), expected)
    theirs = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(load_file(out / "adapter_model.safetensors"), theirs)

    export(tmp_path, out, "--merge")
    assert names_in(out) == ["config.json", "generation_config.json", "model.safetensors"]
    merged = load(out)
    torch.testing.assert_close(logits(merged), expected)
    assert merged.config.tie_word_embeddings == (base == "gpt2")


def test_what_is_trained_or_resized_beside_the_adapter_goes_with_it(attach, bases, tmp_path):
    def resized():
        model = load(bases / "llama")
        model.resize_token_embeddings(48, mean_resizing=False)
        return model

    model = peft.get_peft_model(resized(), lora(use_dora=True), adapter_name="mine")
    model.add_adapter("idle", lora())
    model.get_base_model().model.norm.requires_grad_(True)
    trained(attach, model).save_checkpoint(tmp_path)
    export(tmp_path, tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(resized(), tmp_path / "out")
    torch.testing.assert_close(logits(loaded), logits(model))
    assert "its adapter has use_dora, which --merge does not" in refusal(tmp_path, "--merge")


def test_an_injected_adapter_within_wrappers_at_stage_3(attach, bases, tmp_path):
    model = load(bases / "llama")
    model.add_adapter(lora())
    model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    config = make_config(zero_optimization={"stage": 3, "param_persistence_threshold": 0})
    engine = trained(attach, model, config)
    engine.save_checkpoint(tmp_path / "whole")
    engine.save_checkpoint(tmp_path / "lean", exclude_frozen_parameters=True)
    export(tmp_path / "lean", tmp_path / "adapter")
    export(tmp_path / "whole", tmp_path / "merged", "--merge", "--max-shard-size", "4KB")
    loaded = peft.PeftModel.from_pretrained(load(bases / "llama"), tmp_path / "adapter")
    for exported in (loaded, load(tmp_path / "merged")):
        torch.testing.assert_close(logits(exported), logits(model))
    assert "saved without frozen tensors" in refusal(tmp_path / "lean", "--merge")


def test_merging_spans_pieces_and_convolutions_and_rounds_once(attach, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(300_000, 2), nn.Conv2d(2, 3, 2), nn.Embedding(5, 4))

    model = peft.get_peft_model(build(), lora(target_modules=["0", "1", "2"]))
    engine = attach(model, make_config(bf16={"enabled": True}))
    engine.save_checkpoint(tmp_path)
    reference = peft.get_peft_model(build(), lora(target_modules=["0", "1", "2"]))
    reference.load_state_dict(engine.full_state_dict())
    expected = reference.merge_and_unload().state_dict()
    export(tmp_path, tmp_path / "out", "--merge", "--dtype", "float32")
    wide = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(wide, dict(expected), atol=1e-6, rtol=1e-5)
    export(tmp_path, tmp_path / "out", "--merge")
    narrow = load_file(tmp_path / "out" / "model.safetensors")
    assert all(torch.equal(narrow[name], wide[name].bfloat16()) for name in wide)


def test_saves_without_a_trainer_have_the_latest_launchs_adapter(
    attach, start_daemon, bases, tmp_path
):
    flags = ["--state-dir", tmp_path / "state", "--checkpoint-root", tmp_path]
    daemon = start_daemon(*flags)
    periodic = {"dir": tmp_path / "periodic", "every_steps": 1}
    config = make_config(zerod={"address": daemon.address, "job": "j", "checkpoint": periodic})
    for alpha in (6, 20):
        model = peft.get_peft_model(load(bases / "llama"), lora(lora_alpha=alpha))
        trained(attach, model, config).close()
    assert daemon.stop() == 0
    daemon = start_daemon(*flags)
    eventually(lambda: daemon.zeroctl("checkpoint", "j", tmp_path / "asked").returncode == 0)
    for name in ("periodic", "asked"):
        export(tmp_path / name, tmp_path / "out", "--merge")
        torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model))


def test_the_description_is_in_etcd_but_in_no_steps_record(attach, start_etcd, start_daemon, bases):
    etcd = start_etcd().await_ready()
    config = make_config(zerod={"address": start_daemon("--etcd", etcd.url).address, "job": "j"})
    engine = trained(attach, peft.get_peft_model(load(bases / "llama"), lora()), config)
    before = etcd.keys()
    engine.backward(engine(input_ids=IDS, labels=IDS).loss)
    engine.step()
    written = [key for key, revision in etcd.keys().items() if before.get(key) != revision]

    def has_description(key):
        return "adapter_config.json" in etcd.etcdctl("get", key, "--write-out", "fields")

    assert written and any(map(has_description, before))
    assert not any(map(has_description, written))


def test_a_save_has_the_model_as_it_is_then(attach, bases, tmp_path):
    model = peft.get_peft_model(load(bases / "llama"), lora())
    engine = trained(attach, model)
    model.get_base_model().config.use_cache = False
    model.get_base_model().model.layers[0].mlp.up_proj.set_scale("default", 0.25)
    engine.save_checkpoint(tmp_path)
    export(tmp_path, tmp_path / "out", "--merge")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model))
    assert json.loads((tmp_path / "out" / "config.json").read_text())["use_cache"] is False
    assert "has been rescaled" in refusal(tmp_path)


def test_a_periodic_save_follows_the_adapters_scale(attach, start_daemon, bases, tmp_path):
    daemon = start_daemon("--checkpoint-root", tmp_path)
    periodic = {"dir": tmp_path, "every_steps": 2}
    model = peft.get_peft_model(load(bases / "llama"), lora())
    config = make_config(zerod={"address": daemon.address, "checkpoint": periodic})
    engine = trained(attach, model, config)
    model.get_base_model().model.layers[0].mlp.up_proj.set_scale("default", 0.25)
    engine.backward(engine(input_ids=IDS, labels=IDS).loss)
    engine.step()
    engine.close()
    export(tmp_path, tmp_path / "out", "--merge")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model))


UNHANDLED = {
    "IA3Config": peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    "PromptTuningConfig": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "trainable_token_indices": lora(trainable_token_indices=[1]),
}


@pytest.mark.parametrize("name", UNHANDLED)
def test_other_adapters_are_refused_by_name_but_can_be_had_raw(attach, bases, tmp_path, name):
    model = peft.get_peft_model(load(bases / "llama"), UNHANDLED[name])
    attach(model).save_checkpoint(tmp_path)
    assert name in refusal(tmp_path) and name in refusal(tmp_path, "--merge")
    export(tmp_path, tmp_path / "out", "--raw")
    torch.testing.assert_close(
        load_file(tmp_path / "out" / "model.safetensors"), model.state_dict()
    )


def test_an_adapter_that_changed_its_base_is_exported_only_merged(attach, bases, tmp_path):
    model = peft.get_peft_model(load(bases / "llama"), lora(init_lora_weights="pissa"))
    trained(attach, model).save_checkpoint(tmp_path)
    assert "init_lora_weights='pissa' changes the base model" in refusal(tmp_path)
    export(tmp_path, tmp_path / "out", "--merge")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model))


def test_an_adapter_without_a_description_and_a_merge_without_one_are_refused(
    attach, bases, tmp_path
):
    attach(peft.get_peft_model(load(bases / "llama"), lora())).save_checkpoint(tmp_path, "old")
    rewrite_manifest(tmp_path / "old", lambda manifest: manifest["states"].pop("description"))
    assert "has an adapter's weights, but not its configuration" in refusal(tmp_path / "old")
    attach(load(bases / "llama")).save_checkpoint(tmp_path, "full")
    assert "has no adapter" in refusal(tmp_path / "full", "--merge")


def test_a_tied_model_is_merged_at_stage_3(attach):
    model = peft.get_peft_model(make_model(tie_word_embeddings=True), lora())
    engine = attach(model, stage3())
    engine.backward(model(input_ids=IDS, labels=IDS).loss)
    engine.step()
    expected, merged = logits(model), model.merge_and_unload()
    assert merged.config.tie_word_embeddings
    torch.testing.assert_close(logits(merged), expected)


def merge_and_save(state, address, folder):
    remote.start(state, stage3(), peft.get_peft_model(make_model(), lora()), address=address)
    state.engine.backward(state.model(input_ids=IDS, labels=IDS).loss)
    state.engine.step()
    expected = logits(state.model)
    state.model.merge_and_unload()
    state.engine.save_checkpoint(folder)
    return expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_after_merge_and_unload_has_the_merged_model(launch, clusters, tmp_path, ranks):
    expected = together(launch(ranks), merge_and_save, clusters[1], tmp_path / "run")[0]
    export(tmp_path / "run", tmp_path / "out")
    torch.testing.assert_close(logits(load(tmp_path / "out")), expected)
