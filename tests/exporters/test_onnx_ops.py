"""The ONNX translations of the custom ops and of the preprocessing, against their originals."""

import numpy as np
import onnx.inliner
import pytest
import torch
from onnxscript import FLOAT, INT64, UINT8
from PIL import Image

from daod import ops
from daod.exporters.onnx_ops import OPSET, TRANSLATIONS
from daod.exporters.onnx_preprocessing import preprocess_images
from daod.utils.geometry import compute_padded_length, compute_resized_size
from tests.exporters.support import RUNTIMES, generate_image, load_onnx_model


class CustomOps(torch.nn.Module):
    def forward(self, fine, coarse, boxes, scores, groups, rois):
        maps, scales = [fine, coarse], [0.25, 0.125]
        return (
            ops.roi_align(fine, list(boxes), (2, 3), 0.25),
            ops.roi_align(fine, rois, 3, 0.25, 2, aligned=True),
            ops.multiscale_roi_align(maps, rois, 2, scales, canonical_size=40),
            ops.multiscale_roi_align(maps, rois, 2, scales, -1, True, levels=groups[0] // 20),
            *ops.segmented_nms(boxes, scores, groups, 0.2, 7, 0.3),
            *ops.segmented_nms(boxes, scores.log().floor() + scores, None, 0.4, 40),
            ops.batched_nms(boxes[0], scores[0], groups[0], 0.1),
        )


def generate_op_inputs(seed):
    """Return the inputs of `CustomOps`, with boxes outside the maps and invalid entries."""
    torch.manual_seed(seed)
    corners = torch.rand(2, 30, 2) * 50 - 10
    boxes = torch.cat([corners, corners + torch.rand(2, 30, 2) * 35], 2)
    scores = torch.rand(2, 30)
    scores[1, :3] = torch.tensor([0, torch.nan, 0.3])
    groups = torch.tensor([0, 1, 32, 45])[torch.randint(4, (2, 30))]
    rois = torch.cat([torch.randint(-1, 3, (30, 1)), boxes[0]], 1)
    rois[0, 1], rois[1, 4] = torch.nan, torch.inf
    return torch.randn(2, 3, 10, 12), torch.randn(2, 3, 5, 6), boxes, scores, groups, rois


@pytest.fixture(scope="module")
def ops_model():
    return torch.onnx.export(
        CustomOps().eval(),
        generate_op_inputs(0),
        custom_translation_table=TRANSLATIONS,
        opset_version=OPSET,
        verbose=False,
    ).model_proto


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_translations_match_kernels(ops_model, runtime):
    run_model = load_onnx_model(ops_model, runtime)
    for seed in range(20):
        inputs = generate_op_inputs(seed)
        outputs = run_model(*(tensor.numpy() for tensor in inputs))
        for index, (actual, expected) in enumerate(zip(outputs, CustomOps()(*inputs), strict=True)):
            np.testing.assert_allclose(actual, expected.numpy(), atol=1e-4, err_msg=f"{index=}")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_preprocessing_is_bit_exact_with_pillow(runtime):
    model = preprocess_images.to_model_proto(
        input_types=[UINT8["height", "width", 3], INT64[1], INT64[1]],
        output_types=[FLOAT[1, 3, None, 32, None, 32], INT64[1, 2], INT64[1, 2]],
        ir_version=8,
    )
    run_model = load_onnx_model(onnx.inliner.inline_local_functions(model), runtime)
    generator = np.random.default_rng(0)
    cases = [(49, 98, 64, 160), (1, 1, 64, 160), (900, 2, 64, 160), (1920, 1080, 320, 533)]
    cases += generator.integers((4, 4, 8, 100), (300, 300, 100, 200), (200, 4)).tolist()
    for width, height, size, max_size in cases:
        image = generate_image(width, height)
        resized_width, resized_height = compute_resized_size(width, height, size, max_size)
        resized = Image.fromarray(image)
        # Two calls, because the order of the passes in one call depends on Pillow's version.
        for pass_size in ((resized_width, height), (resized_width, resized_height)):
            resized = resized.resize(pass_size, Image.Resampling.BILINEAR)
        expected = np.zeros((*map(compute_padded_length, (resized_height, resized_width)), 3))
        expected[:resized_height, :resized_width] = resized

        blocks, image_sizes, original_sizes = run_model(
            image, np.array([size]), np.array([max_size])
        )
        assert image_sizes.tolist() == [[resized_height, resized_width]]
        assert original_sizes.tolist() == [[height, width]]
        pixels = blocks.reshape(3, len(expected), -1).transpose(1, 2, 0) * 255
        np.testing.assert_allclose(pixels, expected, atol=1e-3)
