"""Quantised checkpoints for tests, each with the floats that it stands for, worked out apart from fxshard."""

import copy
import json

import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_quant, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.pytorch_utils import Conv1D


def as_nf4(weight):
    return dequantize_4bit(*quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4"))


def as_int8(weight):
    largest = weight.abs().amax(-1, keepdim=True)
    return (weight * (127 / largest)).round() * (largest / 127)


def rounded(model, rounding=as_nf4):
    """Return a copy with its linear and expert weights rounded, but for the head."""
    model = copy.deepcopy(model)
    for path, module in model.named_modules():
        for weight in module.parameters(recurse=False):
            if isinstance(module, Conv1D) and weight.dim() == 2:
                weight.data = rounding(weight.data.T).T.contiguous()
            elif weight.dim() == 3 or (type(module) is torch.nn.Linear and weight.dim() == 2):
                weight.data = weight.data if path == "lm_head" else rounding(weight.data)
    return model


def rewrite(folder, settings, pack):
    """Quantise a saved model in place. `pack` gives the tensors that replace one, and its floats, or None.

    Returns the float model that the folder now stands for.
    """
    file, config = folder / "model.safetensors", folder / "config.json"
    floats, stored = {key: x.clone() for key, x in load_file(file).items()}, {}
    for key, tensor in floats.items():
        parts, floats[key] = pack(key, tensor) or ({key: tensor}, tensor)
        stored |= parts
    save_file({key: x.contiguous() for key, x in floats.items()}, file)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    file.unlink()  # the model may still map it
    save_file({key: x.contiguous() for key, x in stored.items()}, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return model


def is_projection(key, tensor):
    return tensor.dim() == 2 and ".layers." in key and not key.endswith("gate.weight")


def to_fp8(folder, tile=(16, 32)):
    def pack(key, weight):
        if not is_projection(key, weight):
            return None
        grid = [-(-size // each) for size, each in zip(weight.shape, tile)]
        scales = (torch.rand(grid) + 0.5) / 100
        spread = scales.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {key: codes, f"{key}_scale_inv": scales}, codes.float() * spread

    return rewrite(folder, {"quant_method": "fp8", "weight_block_size": tile}, pack)


def to_mxfp4(folder):
    def pack(key, weight):
        if weight.dim() != 3:
            return None
        experts, inputs, outputs = weight.shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
        floats = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
        return {f"{key}_blocks": codes, f"{key}_scales": scales}, floats

    return rewrite(folder, {"quant_method": "mxfp4"}, pack)


def to_4bit(folder, kind="nf4", nested=False):
    def pack(key, weight):
        if not is_projection(key, weight):
            return None
        codes, state = quantize_4bit(weight, blocksize=64, quant_type=kind, compress_statistics=nested)
        parts = {f"{key}.{name}": x.clone() for name, x in state.as_dict(packed=True).items()}
        return parts | {key: codes}, dequantize_4bit(codes, state)

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    return rewrite(folder, {"quant_method": "bitsandbytes"} | settings, pack)


def to_8bit(folder):
    def pack(key, weight):
        if not is_projection(key, weight):
            return None
        codes, largest, _ = int8_vectorwise_quant(weight.half())
        return {key: codes, key.replace("weight", "SCB"): largest}, codes * (largest[:, None] / 127)

    return rewrite(folder, {"quant_method": "bitsandbytes", "load_in_8bit": True}, pack)
