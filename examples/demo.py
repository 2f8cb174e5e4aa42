"""Lowers a pretrained ResNet-50, and compares it with eager PyTorch on photographs.

pip install timm scikit-image
python examples/demo.py
"""

import time

import skimage.data
import timm
import torch
from PIL import Image

import fx2trt

model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
photographs = {"cat": skimage.data.chelsea(), "coffee": skimage.data.coffee(), "rocket": skimage.data.rocket()}
images = torch.stack([prepare(Image.fromarray(pixels)) for pixels in photographs.values()])

started = time.perf_counter()
lowered = fx2trt.lower_to_trt(model, [images[:1]], max_batch_size=8, tf32=False)
seconds = time.perf_counter() - started
print(f"ResNet-50 became one engine of {len(lowered.engine.plan) / 1e6:.0f} MB in {seconds:.0f} s.")
print(lowered.summary())

with torch.no_grad():
    ours, eager = lowered(images), model(images)
label = timm.data.ImageNetInfo().index_to_description
print(f"\n{'photograph':12}{'lowered':24}{'eager':24}largest difference of a logit")
for name, a, b in zip(photographs, ours, eager, strict=True):
    top = [label(int(logits.argmax())).partition(",")[0] for logits in (a, b)]
    print(f"{name:12}{top[0]:24}{top[1]:24}{(a - b).abs().max():.1e}")
