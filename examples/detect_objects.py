"""Finds objects in photographs with a pretrained DETR in one engine, and draws their boxes.

pip install transformers timm torchvision scikit-image
python examples/detect_objects.py [DIRECTORY]
"""

import sys
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageDraw
from torchvision.transforms import v2
from transformers import DetrForObjectDetection

import fx2trt

MIN_SCORE = 0.9


class Detector(torch.nn.Module):
    """Takes a batch of uint8 NHWC frames. Returns each query's score, class and box, in the frame's pixels."""

    def __init__(self, detr):
        super().__init__()
        self.detr = detr
        self.resize = v2.Resize((480, 640), antialias=False)
        self.normalize = v2.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])

    def forward(self, frames):
        _, height, width, _ = frames.shape
        output = self.detr(self.normalize(self.resize(frames.permute(0, 3, 1, 2) / 255)))
        scores, classes = output.logits.softmax(-1)[..., :-1].max(-1)  # The last class means "no object".
        x, y, w, h = output.pred_boxes.unbind(-1)
        corners = (x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height
        return scores, classes, torch.stack(corners, -1)


detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
model = Detector(detr).eval()
photographs = {"astronaut": skimage.data.astronaut(), "cat": skimage.data.chelsea(), "coffee": skimage.data.coffee()}
frames = {name: torch.from_numpy(pixels)[None] for name, pixels in photographs.items()}

spec = fx2trt.Input((1, 240, 320, 3), (1, 480, 640, 3), (1, 1080, 1920, 3), torch.uint8)
lowered = fx2trt.lower_to_trt(model, [frames["cat"]], input_specs=[spec], tf32=False, require_full_compilation=True)
print(lowered.summary())

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "detections")
directory.mkdir(parents=True, exist_ok=True)
for name, frame in frames.items():
    with torch.no_grad():
        (scores, classes, boxes), eager_boxes = lowered(frame), model(frame)[2]
    image = Image.fromarray(photographs[name])
    draw, found, labels = ImageDraw.Draw(image), scores > MIN_SCORE, []
    for score, index, box in zip(scores[found].tolist(), classes[found].tolist(), boxes[found].tolist(), strict=True):
        labels.append(f"{detr.config.id2label[index]} {score:.2f}")
        draw.rectangle(box, outline="lime", width=3)
        draw.text((box[0] + 5, box[1] + 4), labels[-1], fill="lime", font_size=16, stroke_width=2, stroke_fill="black")
    image.save(path := directory / f"{name}.png")
    print(f"{path}: {', '.join(labels)}. Boxes differ from eager's by {(boxes - eager_boxes).abs().max():.1e} pixels.")
