"""The model that runs is the one asked for."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvexp.config import ModelSettings
from kvexp.engine.check import load_checked
from kvexp.errors import KvexpError
from kvexp.models import snapshots
from kvexp.models.prompts import PromptStyle
from kvexp.models.source import Source
from tests.support.families import FAMILIES
from tests.support.models import TEMPLATE, byte_tokenizer, save_model, tiny_config
from tests.support.runs import Lab, assert_same, make_row, text

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}
ROW = make_row(text(40))


def source_of(folder, **settings):
    return Source(ModelSettings(name=str(folder), **settings), "cpu")


def edit(file, *without, **changes):
    stored = {key: value for key, value in json.loads(file.read_text()).items() if key not in without}
    file.write_text(json.dumps(stored | changes))


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


@pytest.fixture(params=["rope_parameters", "rope_theta"])
def spelled(request, folder):
    """As transformers 5 saves it, and as 4 did."""
    value = {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}, "rope_theta": 777.0}[request.param]
    edit(folder / "config.json", "rope_parameters", **{request.param: value})
    return folder


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 777.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 777.0}),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_type": "linear", "factor": 2, "rope_theta": 777}),
        ({"rope_theta": 5.0}, {"rope_type": "default", "rope_theta": 5.0}),
        ({"rope_parameters": {"rope_theta": 5.0}}, {"rope_type": "default", "rope_theta": 5.0}),
        ({"rope_theta": 5.0, "rope_scaling": YARN}, YARN | {"rope_theta": 5.0}),
    ],
)
def test_overrides_merge_in_either_spelling(spelled, changes, expected):
    assert source_of(spelled, config=changes).config.rope_parameters == expected


def test_an_override_reaches_the_network(spelled):
    overridden = Lab(spelled, config={"rope_scaling": YARN}).one("no_press", ROW)
    edit(spelled / "config.json", "rope_theta", rope_parameters=YARN | {"rope_theta": 777.0})
    assert_same(overridden, Lab(spelled).one("no_press", ROW))
    assert source_of(spelled, config={"rope_scaling": {"factor": 4.0}}).architecture.max_tokens == 4 * 4096
    plain = source_of(spelled, config={"rope_scaling": None}).config.rope_parameters
    assert plain == {"rope_type": "default", "rope_theta": 777.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_thta": 5},
        {"rope_theta": 777},
        {"rope_scaling": {"factor": 2.0}},
        {"rope_scaling": YARN | {"betta_fast": 2}},
        {"rope_scaling": None},
        {"rope_local_base_freq": 5},
        {"sliding_window": 8},
        {"torch_dtype": "float16"},
        {"use_cache": False},
        {"text_config": {"rope_theta": 5}},
        {"rope_theta": 5, "num_hidden_layers": 3},
    ],
)
def test_an_override_that_would_change_nothing_is_refused(spelled, changes):
    with pytest.raises(KvexpError, match=rf"model\.config\.{list(changes)[-1]}.* would change nothing"):
        source_of(spelled, config=changes)


def test_overrides_reach_nested_sections_and_what_derives_from_them(tmp_path):
    tiny_config("gemma3", layer_types=["sliding_attention"] * 2 + ["full_attention"]).save_pretrained(tmp_path)
    before = source_of(tmp_path).config.text_config
    for changes in ({"rope_theta": 5.0}, {"text_config": {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}}):
        after = source_of(tmp_path, config=changes).config.text_config
        assert after.rope_parameters["full_attention"]["rope_theta"] == 5 and after.hidden_size == before.hidden_size
        assert after.rope_parameters["sliding_attention"] == before.rope_parameters["sliding_attention"]

    tiny_config("qwen2").save_pretrained(tmp_path)
    sliding = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    with pytest.raises(KvexpError, match="would change nothing"):  # the saved layer types overrule them
        source_of(tmp_path, config=sliding)
    edit(tmp_path / "config.json", "layer_types")
    assert source_of(tmp_path, config=sliding).architecture.windows == (None, 8, 8)


def test_decoding_stops_at_the_templates_and_the_tokenizers_end(folder):
    edit(folder / "generation_config.json", eos_token_id=7)
    edit(folder / "tokenizer_config.json", eos_token="<|user|>")
    assert source_of(folder).load().end_tokens == {7, 1, 0}
    assert source_of(folder, config={"eos_token_id": 9}).load().end_tokens == {9, 1, 0}


def test_a_fine_tune_that_kept_its_base_models_end_token_stops(smollm, tmp_path):
    for path in smollm.source.snapshot.folder.iterdir():
        shutil.copy(path, tmp_path) if path.suffix == ".json" else (tmp_path / path.name).symlink_to(path)
    for name in ("generation_config.json", "config.json"):
        edit(tmp_path / name, eos_token_id=0)
    edit(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert Source(ModelSettings(name=str(tmp_path)), "cpu", hashed=False).prompter.end_tokens == {0, 2}


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json", "tokenizer_config.json"])
def test_a_template_is_found_wherever_the_model_keeps_it(folder, file, caplog):
    (folder / "chat_template.jinja").unlink()
    assert source_of(folder).prompter.build(ROW, PromptStyle()).n_prefix == 0 and "no chat template" in caplog.text
    (folder / file).exists() or (folder / file).write_text("{}")
    edit(folder / file, chat_template=TEMPLATE)
    assert source_of(folder).prompter.build(ROW, PromptStyle()).n_prefix == 2


@pytest.mark.parametrize(("family", "block"), [("llama", 16), ("ministral3, multimodal", None), ("qwen3_5", 16)])
def test_an_fp8_checkpoint_runs_as_its_dequantised_weights(tmp_path, family, block):
    """With a scale for each block, as Qwen publishes them, or for each matrix, as Mistral does."""
    folder = save_model(tmp_path / "plain", FAMILIES[family][0], **FAMILIES[family][1])
    weights, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if ".self_attn." in name and name.endswith("proj.weight")]:
        rows, columns = (block, block) if block else weights[name].shape
        blocks = weights[name].unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        packed |= {name: codes.view_as(weights[name]), f"{name}_scale_inv": scales.squeeze((1, 3)).contiguous()}
        if block is None:
            packed[f"{name}_scale_inv"] = scales.squeeze()
            packed[name.replace("weight", "activation_scale")] = torch.tensor(0.5)
        weights[name] = (codes.float() * scales).view_as(weights[name])
    save_file(weights, folder / "model.safetensors")
    fp8 = shutil.copytree(folder, tmp_path / "fp8")
    save_file(weights | packed, fp8 / "model.safetensors")
    with pytest.raises(KvexpError, match=r"leaves unused, such as .*weight_scale_inv"):
        Lab(fp8)
    method = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    edit(fp8 / "config.json", quantization_config=method | {"activation_scheme": "dynamic" if block else "static"})
    specs = ["kvzip_plus", "critical_snapkv press.window_size=4", "kvgrad"][: 3 if family == "llama" else 1]
    for [found], [expected] in zip(Lab(fp8).grid(specs, [ROW]), Lab(folder).grid(specs, [ROW]), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_mxfp4_checkpoint_runs_as_its_dequantised_weights(tmp_path, dtype):
    plain = save_model(tmp_path / "plain", "gpt_oss", **FAMILIES["gpt_oss"][1] | {"intermediate_size": 32})
    weights, packed, drawn = load_file(plain / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    experts = [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    for name in experts:  # [expert, input, output], stored by output in blocks of 32 inputs
        codes = torch.randint(16, weights[name].mT.shape, generator=drawn)
        packed[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None].contiguous()
        packed[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
        weights[name] = (torch.cat([levels, -levels])[codes] / 16).mT.contiguous()
    save_file(weights, plain / "model.safetensors")
    mxfp4 = shutil.copytree(plain, tmp_path / "mxfp4")
    save_file({name: x for name, x in weights.items() if name not in experts} | packed, mxfp4 / "model.safetensors")
    edit(mxfp4 / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same(*(Lab(folder, dtype=dtype).one("kvzip_plus", ROW) for folder in (mxfp4, plain)))


def test_no_kernel_comes_from_the_hub_by_default_or_by_configuration(folder):
    edit(folder / "config.json", attn_implementation="not a kernel", experts_implementation="nor this")
    network = source_of(folder).network()
    assert network.config._attn_implementation == "sdpa" and not network.use_kernels


def test_a_gpu_without_bfloat16_gets_float16(folder, monkeypatch):
    edit(folder / "config.json", dtype="bfloat16")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a driver whose workers have the GPUs
    assert Source(ModelSettings(name=str(folder)), "cuda").settings.dtype == "bfloat16"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert Source(ModelSettings(name=str(folder)), "cuda").settings.dtype == "float16"
    with pytest.raises(KvexpError, match=r"set model\.dtype=float16"):
        Source(ModelSettings(name=str(folder), dtype="bfloat16"), "cuda").network()


@pytest.mark.parametrize("method", ["bitsandbytes", "awq", "gptq", "compressed-tensors", "new"])
def test_other_quantised_checkpoints_are_refused_before_their_weights_load(folder, method):
    edit(folder / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(KvexpError, match=f"is quantised with {method}"):
        source_of(folder)


def test_large_weights_are_known_by_their_bytes_and_read_once(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(snapshots, "HASHED_BYTES", 0)
    monkeypatch.setattr(snapshots, "SETTLED_SECONDS", 0)
    reads, read = [], snapshots._read
    monkeypatch.setattr(snapshots, "_read", lambda path: reads.append(path.name) or read(path))
    twin = shutil.copytree(folder, tmp_path / "twin")
    first = source_of(folder).settings.revision
    assert source_of(folder).settings.revision == first and reads.count("model.safetensors") == 1
    assert source_of(twin).settings.revision == first and len(list((tmp_path / "assets").rglob("hashes/*"))) == 2

    weights = twin / "model.safetensors"
    status = weights.stat()
    with weights.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(b"other")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert source_of(twin).settings.revision != first


def test_a_callers_network_stays_as_it_was(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_parameters": {"rope_type": "longrope", **factors}, "original_max_position_embeddings": 64}
    network = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, "phi3", **rope)).train()
    tokens = torch.arange(3, 23)[None]

    def look():
        modules = [(type(m), m.training, len(m._forward_pre_hooks)) for m in network.modules()]
        return modules, [p.requires_grad for p in network.parameters()], network(tokens).logits.tolist()

    before = look()
    model = load_checked(Source.of(network, byte_tokenizer()))
    assert look() == before
    assert model.decoder.embed_tokens.weight.data_ptr() == network.model.embed_tokens.weight.data_ptr()
    with pytest.raises(KvexpError, match="dtype cannot be changed"):
        Source.of(network, byte_tokenizer(), ModelSettings(name="mine", dtype="float16"))
    with pytest.raises(KvexpError, match="must be a causal language model"):
        Source.of(network.model, byte_tokenizer())


def test_the_output_projection_of_a_callers_adapted_network_includes_the_adapter(tiny_folder):
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(target_modules=["o_proj", "q_proj", "up_proj"], init_lora_weights=False)
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_folder), adapter)
    found = load_checked(Source.of(network, byte_tokenizer())).output_weight(1)
    merged = network.merge_and_unload().model.layers[1].self_attn.o_proj.weight
    torch.testing.assert_close(found.permute(2, 0, 1, 3).flatten(1), merged)


def test_the_size_of_the_weights_is_known_without_them(folder):
    expected = sum(weight.nbytes for weight in load_file(folder / "model.safetensors").values())
    (folder / "model.safetensors").unlink()
    assert source_of(folder, dtype="bfloat16").weight_bytes == expected / 2
