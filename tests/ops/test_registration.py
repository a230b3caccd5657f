"""Tests the ops' registration: schemas, fake kernels, autograd and compilation."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from daod import ops
from daod.ops._library import OP_NAMES
from tests.ops.support import assert_equal, make_random_boxes


def make_sample_arguments(device, channels_last):
    """Returns sample arguments for each native op, by op name."""
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def make_features(*shape):
        return torch.randn(shape).to(device, memory_format=layout)

    def make_uniform(*shape):
        return torch.rand(shape, device=device)

    def require_grad(*tensors):
        return [tensor.requires_grad_() for tensor in tensors]

    boxes = make_random_boxes(6, 30, 20).to(device)
    rois = torch.cat([make_uniform(6, 1).round(), boxes], 1)
    boxes, labels = boxes.view(2, 3, 4), torch.tensor([[1, 0, 1], [1, 1, 0]], device=device)
    pooling_options = [1 / 4, 1 / 8], 2, False, 16.0, 3, channels_last
    loss_inputs = make_features(2, 4, 3, 5), make_uniform(3, 4), labels[:, 1], labels[:, :2] + 2
    return {
        "roi_align": (
            require_grad(make_features(2, 4, 8, 9), make_features(2, 4, 4, 5)),
            rois,
            None,
            2,
            3,
            *pooling_options,
        ),
        "roi_align_backward": (
            make_features(6, 4, 2, 3),
            rois,
            labels.flatten(),
            2,
            [8, 9, 4, 5],
            *pooling_options,
        ),
        "segmented_nms": (boxes, make_uniform(2, 3), labels, 0.5, 4, 0.1),
        "match_boxes": (boxes[0], boxes, labels, 0.3, 0.7, True),
        "reverse_gradient": (
            *require_grad(make_features(2, 4, 3, 5), make_uniform(2, 4, 3, 5)),
            make_uniform(),
        ),
        "patch_domain_loss": (
            *require_grad(make_features(2, 4, 3, 5), make_uniform(3, 4), make_uniform(3)),
            *loss_inputs[2:],
            channels_last,
        ),
        "patch_domain_loss_backward": (
            *(
                make_uniform(),
                make_uniform(2, 3),
                *loss_inputs,
                make_uniform(2, 3, 5, 3),
                labels.sum(),
            ),
            channels_last,
        ),
    }


def test_op_names_lists_all_registered_ops():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("daod::")}
    # These are checked in test_conv.py and test_quantized.py.
    cpu_only = "conv", "conv_gradients", "quantize_weight", "quantized_conv", "quantized_attention"
    assert names == {f"daod::{name}" for name in (*OP_NAMES, *cpu_only)}


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("name", OP_NAMES)
def test_ops_pass_opcheck(device, name, channels_last):
    torch.library.opcheck(
        getattr(torch.ops.daod, name), make_sample_arguments(device, channels_last)[name]
    )


def run_step(features, weight, boxes, labels):
    """Calls every op, composed as in a training step."""
    detector, hidden = ops.grad_fork(features, 0.5)
    indices, _ = ops.segmented_nms(boxes, boxes.sum(2), None, 0.5, 3)
    matches = ops.match_boxes(boxes, boxes, labels, 0.3, 0.7, True)
    pooled = ops.roi_align(detector, list(boxes), 2, 0.25)
    loss, means = ops.patch_domain_loss(hidden, weight, None, labels[:, 0])
    return loss + means.sum() + pooled.square().sum(), indices, matches


def make_step_inputs(device):
    features = torch.randn(2, 4, 6, 7, device=device, requires_grad=True)
    weight = torch.randn(1, 4, device=device, requires_grad=True)
    boxes = make_random_boxes(10, 24, 20).view(2, 5, 4).to(device)
    labels = torch.ones(2, 5, dtype=torch.int64, device=device)
    return features, weight, boxes, labels


def test_ops_compile_without_graph_breaks(device):
    inputs = make_step_inputs(device)

    def run_forward_backward(function):
        results = function(*inputs)
        return *results, *torch.autograd.grad(results[0], inputs[:2])

    assert_equal(
        run_forward_backward(torch.compile(run_step, backend="aot_eager", fullgraph=True)),
        run_forward_backward(run_step),
    )


def test_fake_kernels_infer_shapes_and_reject_mixed_devices():
    features, weight, boxes, labels = make_step_inputs("meta")
    loss, indices, matches = run_step(features, weight, boxes, labels)
    loss.backward()
    assert (features.grad.shape, indices.shape, matches.shape) == (features.shape, (2, 3), (2, 5))

    with FakeTensorMode(), pytest.raises(RuntimeError, match="same device"):
        ops.roi_align(torch.empty(1, 2, 3, 3, device="meta"), torch.empty(1, 5), 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ops_replay_from_cuda_graph():
    """Capture fails on a host sync, and omits a kernel that is not on the current stream."""
    inputs = make_step_inputs("cuda")

    def run_forward_backward():
        results = run_step(*inputs)
        return [x.detach() for x in (*results, *torch.autograd.grad(results[0], inputs[:2]))]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_forward_backward()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run_forward_backward()
    inputs[0].detach().normal_()
    graph.replay()
    assert_equal(replayed, run_forward_backward())
