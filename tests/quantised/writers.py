"""Quantised safetensors as each library writes them, with the values that they stand for.

bitsandbytes and compressed-tensors write their own. AWQ and GPTQ are packed here from their
definitions, because their libraries need other versions of torch and transformers.
"""

import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.support.checkpoints import write_json
from tests.support.libraries import bnb

FP8 = torch.float8_e4m3fn


class Writer(NamedTuple):
    config: dict
    write: Callable  # a weight gives its tensors by their names in the layer, and float32 values


def pack(codes, bits, order=None):
    """Along the last axis into int32 words, whose lowest field holds the first of `order`."""
    each = 32 // bits
    fields = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % each))
    fields = fields.unflatten(-1, (-1, each))[..., order or slice(None)]
    return (fields << bits * torch.arange(each)).sum(-1).int()


def group_of_each_input(inputs, size, shuffled):
    groups = torch.arange(inputs) // (inputs if size == -1 else size)
    return groups[torch.randperm(inputs)] if shuffled else groups


def round_to_nearest(weight, bits, groups, symmetric, dtype):
    """Codes, then scales and zeros as [outputs, groups], then scale * (code - zero)."""
    top, weight = 2**bits - 1, weight.float()
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([each.amin(1).clamp(max=0) for each in members], 1)
    high = torch.stack([each.amax(1).clamp(min=1e-3) for each in members], 1)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).to(dtype)
    zeros = (-low / scales).round().clamp(0, top)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, scales[:, groups].float() * (codes - zeros[:, groups])


def awq(size=128, dtype=torch.float16):
    def write(weight):
        groups = group_of_each_input(weight.shape[1], size, shuffled=False)
        codes, scales, zeros, values = round_to_nearest(weight, 4, groups, False, dtype)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        words = {"qweight": pack(codes.T, 4, order), "qzeros": pack(zeros.T, 4, order)}
        return words | {"scales": scales.T}, values

    return Writer({"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, write)


def gptq(bits=4, size=128, sym=False, desc_act=False, version="gptq", dtype=torch.float16):
    def write(weight):
        groups = group_of_each_input(weight.shape[1], size, desc_act)
        codes, scales, zeros, values = round_to_nearest(weight, bits, groups, sym, dtype)
        ones = pack(torch.ones(32 // bits), bits) * (version == "gptq")
        words = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits) - ones}
        return words | {"scales": scales.T, "g_idx": groups.int()}, values

    settings = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return Writer(settings | {"quant_method": "gptq", "checkpoint_format": version}, write)


def nf4(nested=True, size=64, storage=torch.uint8, dtype=torch.bfloat16):
    @torch.compiler.set_stance("force_eager")  # it would spend seconds compiling for odd shapes
    def write(weight):
        codes, state = bnb.quantize_4bit(
            weight.to(dtype),
            blocksize=size,
            compress_statistics=nested,
            quant_type="nf4",
            quant_storage=storage,
        )
        tensors = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        return tensors | {"weight": codes}, bnb.dequantize_4bit(codes, state).float()

    settings = {"load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": "nf4"}
    return Writer(settings | {"quant_method": "bitsandbytes"}, write)


def _tiles(weight, tile):
    """[rows of tiles, columns of tiles, weights], padded with zeros."""
    height, width = (size or whole for size, whole in zip(tile, weight.shape, strict=True))
    padding = (0, -weight.shape[1] % width, 0, -len(weight) % height)
    padded = torch.nn.functional.pad(weight, padding)
    return padded.unfold(0, height, height).unfold(1, width, width).flatten(2)


def _compressed_config(format, weights):
    group = {"targets": ["Linear"], "format": format, "weights": weights}
    groups = {"config_groups": {json.dumps(weights): group}}
    return groups | {"quant_method": "compressed-tensors", "format": format}


def compressed(format="pack-quantized", dtype=torch.bfloat16, **settings):
    args = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)
    tile = args.block_structure or (args.strategy != "tensor", args.group_size)

    def write(weight):
        weight = weight.to(dtype)
        tiles = _tiles(weight, [int(size or 0) for size in tile])
        scale, zero = calculate_qparams(tiles.amin(2), tiles.amax(2), args)
        scale, zero = (t.flatten() if args.strategy == "tensor" else t for t in (scale, zero))
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(state, scheme)
        # The library multiplies in the scale's type, so a 16-bit scale gives these values rounded.
        widened = tensors | {"weight_scale": scale.float()}
        values = compressor.decompress(widened, scheme)["weight"]
        assert torch.equal(values.to(dtype), compressor.decompress(tensors, scheme)["weight"])
        return tensors, values

    return Writer(_compressed_config(format, args.model_dump(mode="json")), write)


def compressed_reordered(size):
    """With `weight_g_idx`, which the library's newest releases no longer write."""

    def write(weight):
        groups = group_of_each_input(weight.shape[1], size, shuffled=True)
        codes, scales, zeros, values = round_to_nearest(weight, 4, groups, False, torch.float16)
        return {
            "weight_packed": pack(codes, 4),
            "weight_shape": torch.tensor(weight.shape),
            "weight_scale": scales,
            "weight_zero_point": pack(zeros.T, 4).T,
            "weight_g_idx": groups.int(),
        }, values

    weights = {"num_bits": 4, "group_size": size, "symmetric": False, "actorder": "group"}
    return Writer(_compressed_config("pack-quantized", weights | {"strategy": "group"}), write)


def fp8(tile=(128, 128), name="weight_scale_inv", method="fp8"):
    """A 0 in `tile` means the whole axis. transformers dequantises only whole tiles."""

    def write(weight):
        scales = _tiles(weight.float(), tile).abs().amax(2) / 448
        spread = scales
        for axis, (size, whole) in enumerate(zip(tile, weight.shape, strict=True)):
            spread = spread.repeat_interleave(size or whole, axis).narrow(axis, 0, whole)
        codes = (weight / spread).to(FP8)
        values = codes.float() * spread
        scales = scales if any(tile) else scales.squeeze()
        if not any(size and whole % size for size, whole in zip(tile, weight.shape, strict=True)):
            stored = {"weight": codes, "weight_scale_inv": scales}
            values = Fp8Dequantize(None).convert(stored)["weight"]
        return {"weight": codes, name: scales}, values

    return Writer({"quant_method": method, "weight_block_size": tile if all(tile) else None}, write)


def save(tensors, file):
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, file)


def quantise_checkpoint(source, folder, config, writer_for):
    """Two copies of `source`: one quantised, and one with the values of that in float32.

    `writer_for` takes a linear layer's name, and gives None to leave it as it is.
    """
    torch.manual_seed(0)
    stored, values = {}, {}

    def convert(layer, weight):
        writer = writer_for(layer)
        tensors, exact = (
            writer.write(weight.contiguous()) if writer else ({"weight": weight}, weight)
        )
        stored.update({f"{layer}.{name}": each for name, each in tensors.items()})
        return exact.float()

    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            prefix, _, last = name.rpartition(".")
            if prefix.endswith(".experts"):  # [experts, inputs, outputs], which become layers
                kinds = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
                experts = [
                    [convert(f"{prefix}.{index}.{kind}", part) for kind, part in parts]
                    for index, expert in enumerate(tensor)
                    for parts in [zip(kinds, expert.T.chunk(len(kinds)), strict=True)]
                ]
                values[name] = torch.stack([torch.cat(parts).T for parts in experts])
            elif last == "weight" and tensor.ndim == 2 and "embed" not in name:
                values[name] = convert(prefix, tensor)
            else:
                stored[name], values[name] = tensor, tensor.float()

    copies = folder / "quantised", folder / "dequantised"
    for copy, tensors in zip(copies, (stored, values), strict=True):
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.safetensors*"))
        save(tensors, copy / "model.safetensors")
    original = json.loads((source / "config.json").read_bytes())
    write_json(copies[0] / "config.json", original | {"quantization_config": config})
    return copies
