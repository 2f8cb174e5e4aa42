"""Lowers unedited detectors with random weights, and compares them with eager: `python -m tests.models.detectors`."""

import argparse
import re
import time
import warnings

import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection

import fx2trt
from fx2trt.errors import FallbackWarning

MIN_SHARE = 0.95
GIVEN_SIZES = [(240, 320), (480, 200), (200, 480)]
OTHER_SIZES = [(300, 400), (451, 213), (256, 256)]
TORCHVISION = {
    "Faster R-CNN": detection.fasterrcnn_resnet50_fpn,
    "Mask R-CNN": detection.maskrcnn_resnet50_fpn,
    "RetinaNet": detection.retinanet_resnet50_fpn,
    "SSDlite": detection.ssdlite320_mobilenet_v3_large,
}


def frame(height, width):
    """Smooth noise, so that different places have different features."""
    return nn.functional.interpolate(torch.rand(1, 3, 9, 9), (height, width), mode="bilinear")[0]


@torch.no_grad()
def with_distinct_scores(model, *inputs):
    """As they are initialized, the features explode or vanish, so that all scores tie or miss the threshold."""
    model.eval()
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
        elif isinstance(module, nn.Conv2d) and "_head.conv." in name:
            nn.init.kaiming_normal_(module.weight)
        elif name.endswith("regression_head.bbox_reg"):
            # Offsets as small as a trained model's. Larger ones make boxes thousands of pixels wide, and eager's own
            # rounding in their corners then exceeds the tolerance.
            module.weight /= 10
    model(*inputs)
    return model.eval()


def assert_same_detections(actual, expected, tolerance=1e-3):
    """Detections whose scores are equal but for rounding may come in another order."""
    assert len(actual["boxes"]) == len(expected["boxes"]) > 0
    # Boxes outside the frame are clipped to the same empty box, so only their scores tell them apart.
    keys = [torch.column_stack([each["boxes"], each["labels"], each["scores"]]) for each in (expected, actual)]
    order = torch.cdist(*keys, p=1).argmin(1)
    assert_close({name: values[order] for name, values in actual.items()}, expected, atol=tolerance, rtol=tolerance)


@torch.no_grad()
def check_on_frames(model, given, others, **options):
    """Lowers `model` for frames of the `given` sizes. Returns the result, and the detections at each other size."""
    first, *rest = [([frame(*size)],) for size in given]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is lowered in parts")
        lowered = fx2trt.lower_to_trt(model, first, additional_inputs=rest, tf32=False, **options)
    counts = []
    for image in (frame(*size) for size in others):
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)  # A call that no engine fits would run in PyTorch.
            (actual,) = lowered([image])
        assert_same_detections(actual, model([image])[0])
        counts.append(len(actual["boxes"]))
    return lowered, counts


def torchvision_row(name, min_size):
    sizes = {} if name == "SSDlite" else {"min_size": min_size, "max_size": min_size * 5 // 3}
    limits = {"box_detections_per_img": 20} if name == "Mask R-CNN" else {}
    model = TORCHVISION[name](weights=None, weights_backbone=None, **sizes, **limits)
    with_distinct_scores(model, [frame(*size) for size in GIVEN_SIZES])
    first, *rest = [([frame(*size)],) for size in GIVEN_SIZES]
    report = fx2trt.explain(model, first, additional_inputs=rest)
    lowered, counts = check_on_frames(model, GIVEN_SIZES, OTHER_SIZES)
    assert len(lowered.engines) == len(report.engines)
    return report, "submodules" if hasattr(lowered, "parts") else "one graph", f"{counts} detections"


@torch.no_grad()
def rt_detr_row(size):
    config = transformers.RTDetrConfig(freeze_backbone_batch_norms=False)
    images = torch.stack([frame(size, size) for _ in range(3)])
    model = with_distinct_scores(transformers.RTDetrForObjectDetection(config), images)
    options = {"max_batch_size": 32, "require_full_compilation": True}
    report = fx2trt.explain(model, [images[:1]], max_batch_size=32)
    lowered = fx2trt.lower_to_trt(model, [images[:1]], tf32=False, **options)
    assert len(lowered.engines) == 1
    for batch in (images[2:], images):
        for actual, expected in zip(lowered(batch).pred_boxes, model(batch).pred_boxes, strict=True):
            assert_close(actual[torch.cdist(expected, actual, p=1).argmin(1)], expected, atol=1e-3, rtol=0)
    return report, "one graph", "batches of 1 and 3"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression to find in the models' names")
    parser.add_argument("--size", type=int, default=256, help="the shorter side that a model resizes frames to")
    options = parser.parse_args()
    for name in filter(re.compile(options.pattern).search, [*TORCHVISION, "RT-DETR"]):
        torch.manual_seed(0)
        started = time.process_time()
        report, way, checked = torchvision_row(name, options.size) if name in TORCHVISION else rt_detr_row(options.size)
        print(
            f"{name}: {way}, {len(report.engines)} engine(s), {report.engine_share:.1%} of "
            f"{report.multiply_adds / 1e9:.1f} G multiply-adds; {checked}; {time.process_time() - started:.0f} s",
            flush=True,
        )
        assert report.engine_share >= MIN_SHARE


if __name__ == "__main__":
    main()
