"""transformers in float32, a row at a time, corrected where it departs from a model's makers."""

import functools
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import model_class


class Reference:
    def __init__(self, checkpoint, follow_meta=("taps", "blind_rows"), **image_settings):
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        self.kind = config.model_type
        self._checkpoint, self._image_settings = checkpoint, image_settings
        if self.kind == "mllama" and "taps" in follow_meta:  # a layer's input, not its output
            taps = config.vision_config.intermediate_layers_indices
            config.vision_config.intermediate_layers_indices = [index - 1 for index in taps]
        self.model = model_class(config).from_pretrained(
            checkpoint, config=config, dtype=torch.float32
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self._sighted = None
        if self.kind == "mllama" and "blind_rows" in follow_meta:
            for name, module in self.model.named_modules():
                if name.endswith(".cross_attn"):
                    module.register_forward_hook(self._silence_blind_rows)

    def encode(self, messages):
        """The model's inputs for a conversation whose images are PIL images or paths."""
        if self.kind == "idefics3":  # its templates may need parts
            messages = [_with_parts(message) for message in messages]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
        sources = [part["image"] for part in parts if part["type"] == "image"]
        images = [s if isinstance(s, Image.Image) else Image.open(s).copy() for s in sources]
        if not images:
            return {"input_ids": self._ids(text)}
        if self.kind == "llama4":
            return self._llama4_inputs(text, images)
        settings = {}
        if self.kind == "gemma3":  # whose processor has defaults that hide the stored settings
            stored = self._processor.image_processor.to_dict()
            settings = {k: v for k, v in stored.items() if "pan_and_scan" in k and v is not None}
            settings |= self._image_settings
        inputs = self._processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt", **settings
        )
        if self.kind == "gemma4_unified":
            inputs |= _merged_patches(inputs, self.model.config.vision_config.pooling_kernel_size)
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    @torch.no_grad()
    def logprobs(self, inputs, generated):
        """[prompt and generated tokens, vocabulary]. Row i predicts token i + 1."""
        inputs = dict(inputs)
        prompt, extra = inputs.pop("input_ids"), torch.tensor([generated], dtype=torch.long)
        ids = torch.cat([prompt, extra], dim=1)
        if (mask := inputs.get("cross_attention_mask")) is not None:
            mask = torch.cat([mask, mask[:, -1:].expand(-1, len(generated), -1, -1)], dim=1)
            inputs["cross_attention_mask"], self._sighted = mask, mask.flatten(2).any(-1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(extra)], dim=1)
        if self.kind == "gemma4_unified" and "mm_token_type_ids" in inputs:
            # Its forward pass lets an image attend both ways in global layers too, unlike Google's
            # code and the masks that it makes for a static cache.
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config,
                ids[..., None].float(),
                None,
                None,
                None,
                inputs["mm_token_type_ids"],
            )
        logits = self.model(input_ids=ids, use_cache=False, **inputs).logits[0]
        return torch.log_softmax(logits, dim=-1).numpy()

    def _silence_blind_rows(self, _module, _inputs, output):
        return output[0] * self._sighted[..., None], *output[1:]

    def _ids(self, text):
        return torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)])

    @functools.cached_property
    def _processor(self):
        """With Pillow's resizing, as torchvision's moves log-probabilities by itself."""
        if self.kind == "mllama":
            from transformers.models.mllama.image_processing_pil_mllama import (
                MllamaImageProcessorPil,
            )

            images = MllamaImageProcessorPil.from_pretrained(self._checkpoint)
            return transformers.MllamaProcessor(images, self.tokenizer, chat_template="unused")
        if self.kind == "gemma3":
            from transformers.models.gemma3.image_processing_pil_gemma3 import (
                Gemma3ImageProcessorPil,
            )

            return transformers.Gemma3Processor(
                Gemma3ImageProcessorPil.from_pretrained(self._checkpoint),
                self.tokenizer,
                image_seq_length=self.model.config.mm_tokens_per_image,
            )
        if self.kind.startswith("gemma4"):
            from transformers.models.gemma4.image_processing_pil_gemma4 import (
                Gemma4ImageProcessorPil,
            )

            images = Gemma4ImageProcessorPil.from_pretrained(
                self._checkpoint, **self._image_settings
            )
            return _unchecked(transformers.Gemma4Processor)(None, images, self.tokenizer, None)
        if self.kind == "mistral3":
            return self._pixtral_processor()
        if self.kind.startswith("qwen"):
            from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
                Qwen2VLImageProcessorPil,
            )

            name = "Qwen2_5_VLProcessor" if self.kind == "qwen2_5_vl" else "Qwen3VLProcessor"
            stored = Qwen2VLImageProcessorPil.get_image_processor_dict(self._checkpoint)[0]
            images = Qwen2VLImageProcessorPil(**stored | self._image_settings)
            return _unchecked(getattr(transformers, name))(images, self.tokenizer)
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil,
        )

        images = Idefics3ImageProcessorPil.from_pretrained(self._checkpoint, **self._image_settings)
        return transformers.Idefics3Processor(
            images, self.tokenizer, image_seq_len=self.model.model.image_seq_len
        )

    def _pixtral_processor(self):
        """Its module imports one function from torchvision's twin of the Pillow module."""
        package, config = "transformers.models.pixtral", self.model.config
        with_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{package}.image_processing_pixtral", with_pillow)
        processor = _unchecked(
            importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
        )
        images = with_pillow.PixtralImageProcessorPil.from_pretrained(
            self._checkpoint, **self._image_settings
        )
        patch, merged = config.vision_config.patch_size, config.spatial_merge_size
        return processor(images, self.tokenizer, patch_size=patch, spatial_merge_size=merged)

    def _llama4_inputs(self, text, images):
        """transformers' own geometry and token layout. Its pixels need torchvision and are
        normalised in bfloat16, so those are made here, with Pillow and in float32."""
        geometry = _without_torchvision("llama4/image_processing_llama4.py")
        settings = json.loads((Path(self._checkpoint) / "preprocessor_config.json").read_bytes())
        settings |= self._image_settings
        side, fill = settings["size"]["height"], settings.get("resize_to_max_canvas", False)
        size = transformers.image_utils.SizeDict(height=side, width=side)
        canvases = torch.tensor(
            geometry["find_supported_resolutions"](settings["max_patches"], size)
        )
        layout = object.__new__(transformers.Llama4Processor)
        vision = self.model.config.vision_config
        tiles, pieces = [], text.split("<|image|>")
        for index, image in enumerate(images):
            original = image.size[::-1]
            height, width = geometry["get_best_fit"](original, canvases, fill).tolist()
            box = np.minimum(np.maximum(original, side), (height, width)).tolist()
            fitted = geometry["get_max_res_without_distortion"](
                original, (height, width) if fill else box
            )
            canvas = np.zeros((height, width, 3), np.uint8)
            fitted = [max(length, 1) for length in fitted]
            canvas[: fitted[0], : fitted[1]] = image.resize(fitted[::-1], Image.BILINEAR)
            rows, columns = height // side, width // side
            tiles += [t for band in np.split(canvas, rows) for t in np.split(band, columns, axis=1)]
            if rows * columns > 1:
                tiles.append(np.asarray(image.resize((side, side), Image.BILINEAR)))
            per_tile = (side // vision.patch_size // 2) ** 2
            pieces[index] += layout._prompt_split_image((rows, columns), per_tile)
        pixels = (np.stack(tiles) / 255 - settings["image_mean"]) / settings["image_std"]
        pixel_values = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)
        return {"input_ids": self._ids("".join(pieces)), "pixel_values": pixel_values}


def _unchecked(processor):
    """It then does without the parts that need torchvision, such as the one for video."""

    class Unchecked(processor):
        def check_argument_for_proper_class(self, *_):
            pass

    return Unchecked


def _merged_patches(inputs, side):
    """The one step that the unified Gemma 4's image processor adds to the other's."""
    own = _without_torchvision("gemma4_unified/image_processing_gemma4_unified.py")
    names, images = ("pixel_values", "image_position_ids"), []
    for patches, places in zip(*(inputs[name] for name in names), strict=True):
        is_real = places[:, 0] >= 0
        count = int(is_real.sum()) // side**2
        merged = own["patches_merge"](patches[is_real], places[is_real], count)
        images.append(own["pad_along_first_dim"](*merged, len(patches) // side**2))
    return dict(zip(names, map(torch.stack, zip(*images, strict=True)), strict=True))


def _with_parts(message):
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": parts}


@functools.cache
def _without_torchvision(filename):
    """The plain functions of a transformers module that cannot be imported without torchvision."""
    import ast
    import collections
    import math

    tree = ast.parse((Path(transformers.__file__).parent / "models" / filename).read_bytes())
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    scope = {"torch": torch, "math": math, "defaultdict": collections.defaultdict}
    scope |= {"lru_cache": lambda **_: lambda function: function, "SizeDict": None}
    exec(compile(tree, filename, "exec"), scope)
    return scope
